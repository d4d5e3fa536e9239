"""Edits the ONNX decoder of a language model or of Whisper to have fixed shapes for the NPU."""
