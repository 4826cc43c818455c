site_name: omni-pipelines
site_description: The fast and easy way to run NVIDIA's Cosmos3 image and video models
site_dir: build/site
use_directory_urls: false # The pages also open from a folder, though search needs a server.
hooks: [docgen/site_hooks.py]
plugins: [search]
extra_css: [site.css]

theme:
  name: material
  font: false # Readers' browsers fetch nothing from other sites.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - Get started: overview.md
  - notebooks/README.md
  - Generate:
      - pipelines.md
      - editing.md
      - worlds.md
      - guidance.md
      - recipes.md
      - diffusers.md
      - text.md
      - media.md
      - limits.md
  - Speed and memory:
      - caches.md
      - memory.md
      - scaling.md
      - cpu.md
      - performance.md
  - Data sets:
      - batch.md
      - jobs.md
      - judges.md
      - curation.md
      - export.md
      - training.md
  - Apps:
      - demo.md
      - comfyui.md
      - serving.md
      - hosting.md
  - Reference:
      - Python API: reference/api.md
      - reference/settings.md
      - reference/commands.md
      - reference/routes.md
      - reference/limits.md
  - Formats and rules:
      - reference/recipes.md
      - reference/diffusers.md
      - reference/actions.md
      - reference/media.md
      - reference/step-caches.md
      - reference/checkpoints.md
      - reference/jobs.md
      - reference/folders.md
      - reference/text.md
      - reference/http.md
      - reference/jobs.md
      - reference/folders.md
      - reference/checkpoints.md
      - reference/text.md
      - reference/http.md
  - Project:
      - CHANGELOG.md
      - CONTRIBUTING.md
      - architecture.md
      - gpu.md
      - models/mini/README.md
