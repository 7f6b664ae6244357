"""Start a server, edit some code with it and stop it: python examples/launch.py"""

import longstride

CODE = """def area(width, height):
    if width < 0 or height < 0:
        raise ValueError("sides must not be negative")
    return width * height
"""
prompt = f"# Before\n{CODE}\n# After renaming the function\ndef rectangle_area("

with longstride.launch("HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=1024) as client:
    result = client.generate(prompt, prediction=CODE, stop="\n\n", temperature=0, max_tokens=64)

print(f"def rectangle_area({result.text}")
print(f"{result.usage.completion_tokens} tokens in {result.usage.speculation.rounds} rounds")
