"""Fetch the pretrained models that the slow tests need, by loading each as a task would."""

from huggingface_hub import snapshot_download
from transformers import AutoModel, AutoProcessor

MODELS = ("facebook/sam-vit-base", "google-t5/t5-small", "facebook/dinov2-small", "distilbert/distilgpt2")

for name in MODELS:
    AutoModel.from_pretrained(name)
    AutoProcessor.from_pretrained(name)
snapshot_download("timm/resnet18.a1_in1k", allow_patterns=["config.json", "model.safetensors"])
