site_name: langgraph-multiverse
strict: true
theme:
  font: false  # The pages fetch nothing.
markdown_extensions:
  - tables
  - toc
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_source: false
            show_signature_annotations: true
            merge_init_into_class: true
            members_order: source
            show_root_heading: true
            show_root_full_path: false
            heading_level: 3
            extensions: [unpack_typeddict]  # A signature then lists the keywords of its `**options`.
nav:
  - index.md
  - Tutorial: tutorial.md
  - How to:
      - langsmith-trace.md
      - triage.md
      - sandbox.md
      - user.md
      - judge.md
      - regression-tests.md
      - backtest.md
      - production.md
      - resume.md
      - diverges.md
      - inconclusive.md
  - Reference:
      - concepts.md
      - Storing runs:
          - checkpointer.md
          - import.md
          - exports.md
      - Replaying:
          - replay.md
          - effects.md
          - guard.md
      - Forking:
          - interventions.md
          - diff.md
          - providers.md
      - Analysing:
          - analyses.md
          - attribution.md
          - repair.md
          - experiments.md
      - Interfaces:
          - api.md
          - cli.md
          - console.md
          - langsmith.md
          - server.md
      - benchmarks.md
  - Contributing:
      - architecture.md
      - storage-format.md
