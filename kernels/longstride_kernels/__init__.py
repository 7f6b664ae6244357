"""One operation a file: its Triton kernel and its plain torch reference."""
