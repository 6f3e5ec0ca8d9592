"""Small volumes with a bright and a grey box, and a tiny random SAM to segment them."""

import nibabel
import numpy as np
import torch

AFFINE = np.array([[1.5, 0, 0, -4], [0, 1.0, 0, 9], [0, 0, 2.0, 1], [0, 0, 0, 1]])


def tiny_sam(folder):
    from transformers import SamConfig, SamModel

    vision = {"hidden_size": 32, "output_channels": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "mlp_dim": 32}
    vision |= {
        "image_size": 128,
        "window_size": 6,
        "global_attn_indexes": [1],
        "num_pos_feats": 16,
        "initializer_range": 0.1,
    }
    config = SamConfig(
        vision_config=vision,
        prompt_encoder_config={"hidden_size": 32, "image_size": 128},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 32, "num_attention_heads": 2, "iou_head_hidden_dim": 8},
        initializer_range=0.1,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        SamModel(config).save_pretrained(folder)
    return str(folder)


def phantom(seed, shape=(20, 24, 6)):
    generator, labels = np.random.default_rng(seed), np.zeros(shape, np.uint8)
    x, y = generator.integers(0, 4, 2)
    labels[x : x + 8, y : y + 12], labels[x + 8 : x + 16, y + 6 : y + 18] = 1, 2
    return (100 * labels + generator.integers(0, 20, shape)).astype(np.float32), labels


def save(path, voxels, affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(voxels, affine), path)
    return path


def write_cases(root, numbers, *, folders=("imagesTr", "labelsTr"), suffix=""):
    for number in numbers:
        image, labels = phantom(number)
        save(root / folders[0] / f"case{number}{suffix}.nii.gz", image)
        save(root / folders[1] / f"case{number}.nii.gz", labels)
    return root


def write_decathlon(root):
    return write_cases(write_cases(root, range(6)), [10, 11], folders=("imagesTs", "labelsTs"))
