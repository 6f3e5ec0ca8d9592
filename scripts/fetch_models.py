"""Fetch the pretrained models that the slow tests need, by loading each as a task would."""

from transformers import AutoModel, AutoProcessor

MODELS = ("facebook/sam-vit-base", "google-t5/t5-small", "facebook/dinov2-small", "distilbert/distilgpt2")

for name in MODELS:
    AutoModel.from_pretrained(name)
    AutoProcessor.from_pretrained(name)
