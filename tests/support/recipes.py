"""Overrides that give each built-in task tiny data and a tiny model."""

from .language import tiny_language_model
from .pages import tiny_models, write_published
from .tables import study, write_table
from .volumes import tiny_sam, write_decathlon


def tiny(name, folder):
    match name:
        case "image":
            return {"task.dataset": "digits", "clients.count": 5, "clients.per_round": 2}
        case "tabular":
            write_table(folder / "study.csv", study())
            return {"task.path": "study.csv", "task.target": "ill", "task.site_column": "hospital"}
        case "text":
            (folder / "texts.csv").write_text("user,text\n" + "".join(f"{n},{'to be or not ' * 9}\n" for n in range(3)))
            return {"task.path": "texts.csv"}
        case "causal-lm":
            (folder / "texts.csv").write_text("user,text\n" + "".join(f"{n % 9},to be or not {n}\n" for n in range(40)))
            model = {"task.pretrained_path": tiny_language_model(folder / "lm"), "task.tokens": 16}
            return model | {"task.path": "texts.csv", "task.test_share": 0.3, "clients.count": 3}
        case "segmentation":
            for site in "abc":
                write_decathlon(folder / "data" / site)
            return {"task.path": "data", "task.pretrained_path": tiny_sam(folder / "sam"), "task.size": 32}
        case "synthetic":
            return {"task.features": 6, "task.classes": 3, "task.examples": 5}
        case "docvqa":
            return tiny_models(folder) | {"task.path": str(write_published(folder / "data")), "task.answer_tokens": 3}
