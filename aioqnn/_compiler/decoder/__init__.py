"""Edits the ONNX decoder of a language model, or of Whisper, so that each decoding step has fixed
shapes, as the NPU needs.
"""
