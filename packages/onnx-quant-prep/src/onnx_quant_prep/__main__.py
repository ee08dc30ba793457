"""`python -m onnx_quant_prep`."""

from onnx_quant_prep.cli import run

run()
