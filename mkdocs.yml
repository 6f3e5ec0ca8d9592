site_name: Umbel
site_dir: .venv/site
strict: true
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
theme: {name: readthedocs, highlightjs: false}
extra_css: [tables.css]
plugins:
  - search
nav:
  - index.md
  - glossary.md
  - Tutorials: [tutorial-model.md, tutorial-algorithm.md, hospital-study.md]
  - Experiments: [experiments.md, partitions.md, studies.md, results.md, metrics.md, cross-device.md, speed.md, gpus.md, ray.md]
  - Your own code: [own-task.md, own-script.md, frameworks.md, own-query.md, own-codec.md, selection.md, observers.md]
  - Data: [images.md, segmentation.md, docvqa.md, text.md, language-models.md]
  - Tables and statistics: [tables.md, table-files.md, findings.md, cohort.md, regression.md, trees.md, validation.md]
  - Methods: [algorithms.md, compression.md, lora.md, privacy.md, secure-aggregation.md, robustness.md, adaptation.md, asynchrony.md, papers.md]
  - Real sites: [it-review.md, install.md, federation.md, what-leaves.md, operations.md, networks.md, audit.md, backup.md, upgrade.md, withdrawal.md, flower.md]
  - Reference: [api.md, configuration.md, combinations.md, task-hooks.md, own-algorithm.md, metrics-reference.md, site-replies.md, strict-sites.md, secure-aggregation-protocol.md, measured.md, formats.md, architecture.md, contributing.md]
