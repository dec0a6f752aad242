site_name: core
theme: readthedocs
nav:
  - index.md
  - promise.md
  - Training:
      - training.md
      - data.md
      - collectives.md
      - sharding.md
      - meshes.md
      - choosing-a-mesh.md
      - checkpoints.md
      - exact.md
      - recipes.md
      - migrating.md
  - Running:
      - launching.md
      - clusters.md
      - accelerators.md
      - choosing.md
      - plan.md
      - verify.md
      - profile.md
      - checking.md
      - troubleshooting.md
  - Plugins:
      - writing-a-plugin.md
      - writing-a-strategy.md
      - writing-an-axis.md
      - plugin-reference.md
  - Reference:
      - api.md
      - checkpoint-format.md
      - support.md
      - performance.md
      - architecture.md
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
            filters: ["!^_"]
