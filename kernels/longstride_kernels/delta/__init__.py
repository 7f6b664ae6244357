"""Gated DeltaNet: a causal convolution, then the gated delta rule, then a gated RMSNorm.

For each value head, with the state S [value_dim, key_dim], one token does

    S *= exp(g);  u = beta * (v - S @ k);  S += outer(u, k);  o = S @ q

An entry's *prefix* is its chunk without the root. A round is sure to keep the prefix, and learns
only after the forward pass which nodes of the tree it keeps, the root included. So:

    conv      computes q, k, v, g and beta for every row, and saves those of the nodes
    prefill   takes the state through the prefix, in blocks
    tree      gives every node's output from that one state, and changes nothing
    commit    replays the accepted nodes on the state
    step      does the work of conv and tree in place, for lone roots that are sure to be kept
"""
