site_name: fsl-wfrm
use_directory_urls: false  # So that the pages also open from disk, though without search.
hooks: [scripts/manual.py]

nav:
  - Home: index.md
  - Your own images: [label.md, Fit: fit.md, ship.md, Example: example.md]
  - Research: [evaluate.md, dg.md, methods.md, extending.md, results.md]
  - Look up: [data.md, backbones.md, python.md, speed.md, formats.md]
  - Reference: [reference/commands.md, reference/api.md, reference/algorithms.md]
  - Project: [development.md, changelog.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # GitHub's anchors, so that a link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
