"""llama.cpp's own steps, to quantized files or to an artifact's KL: INPUTS.json OUTPUT."""

import json
import subprocess
import sys
from pathlib import Path

inputs, output = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
output.mkdir()
tools, threads = Path(inputs["llama_cpp"]), str(inputs["threads"])
converted, measured, text = output / "source.16", output / "measured", output / "calibration.txt"
text.write_text(inputs["text"], encoding="utf-8")
subprocess.run([sys.executable, inputs["converter"], inputs["view"], "--outfile", converted], check=True)
windows = ["-f", text, "-t", threads, "-c", str(inputs["seq_len"]), "--chunks", str(len(inputs["windows"]))]
if "artifact" in inputs:
    perplexity = [tools / "llama-perplexity", *windows, "--kl-divergence-base", measured]
    subprocess.run([*perplexity, "-m", converted], check=True)
    subprocess.run([*perplexity, "-m", inputs["artifact"], "--kl-divergence"], check=True)
else:
    importance = ["--imatrix", measured] if inputs["windows"] else []
    if importance:
        imatrix = [tools / "llama-imatrix", "-m", converted, "-o", measured, *windows]
        subprocess.run([*imatrix, "--process-output", "--parse-special", "--no-ppl"], check=True)
    for kind in inputs["types"]:
        command = [tools / "llama-quantize", *importance, converted, output / f"{kind}.gguf", kind, threads]
        subprocess.run(command, check=True)
