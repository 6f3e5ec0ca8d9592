"""Tiny receipts, and a tiny random T5 and ViT to read them."""

import json

import numpy as np
import torch
from PIL import Image

COLOURS = ["red", "green", "blue", "grey"]
VOCABULARY = ["<pad>", "</s>", "<unk>", "question:", "context:", "colour?", "shop", "total", *COLOURS]


def tiny_models(folder):
    import transformers as hf
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(VOCABULARY)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>").save_pretrained(
        folder / "t5"
    )
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0}
    eyes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
        "patch_size": 56,
    }
    with torch.random.fork_rng():
        torch.manual_seed(0)
        hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=len(VOCABULARY), **sizes)).save_pretrained(folder / "t5")
        hf.ViTModel(hf.ViTConfig(**eyes), add_pooling_layer=False).save_pretrained(folder / "vit")
    hf.ViTImageProcessor().save_pretrained(folder / "vit")
    return {"task.pretrained_path": str(folder / "t5"), "task.vision_path": str(folder / "vit")}


def record(number):
    return {
        "question": "Colour?",
        "answers": [COLOURS[number % 4]],
        "words": ["SHOP", COLOURS[number % 4].upper(), "total"],
        "boxes": [[0.1, 0.1, 0.3, 0.2], [0.4, 0.1, 0.9, 0.2], [0.1, 0.5, 0.5, 0.9]],
        "image": f"images/{number % 4}.jpg",
        "provider": f"shop {number // 4}",
    }


def write_lines(path, records):
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return path


def write_receipts(root, records=None):
    (root / "images").mkdir(parents=True, exist_ok=True)
    for number, colour in enumerate(COLOURS):
        Image.new("RGB", (200, 400), colour).save(root / f"images/{number}.jpg")
    write_lines(root / "train.jsonl", map(record, range(24)) if records is None else records)
    write_lines(root / "test.jsonl", map(record, range(100, 104)))
    return root


def write_published(root):
    """The same receipts at two clients, in the layout of PFL-DocVQA."""

    def save(name, numbers):
        entries = [
            {
                "question": each["question"],
                "answers": each["answers"][0],
                "ocr_tokens": each["words"],
                "set_name": "train",
            }
            | {
                "ocr_normalized_boxes": np.array(each["boxes"]),
                "image_name": str(number % 4),
                "question_id": np.int64(number),
            }
            for number, each in zip(numbers, map(record, numbers), strict=True)
        ]
        np.save(root / name, np.array([{"version": 1}, *entries], dtype=object))

    for split in ("train", "test"):
        (write_receipts(root) if split == "train" else root).joinpath(f"{split}.jsonl").unlink()
    for name, numbers in {"train_client_0": range(12), "train_client_1": range(12, 24), "val": range(100, 104)}.items():
        save(f"imdb_{name}.npy", numbers)
    points = {
        f"client_{k}": {f"shop {3 * k + n}": list(range(4 * n + 1, 4 * n + 5)) for n in range(3)} for k in range(2)
    }
    (root / "data_points.json").write_text(json.dumps(points))
    return root
