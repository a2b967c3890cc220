# A local lmms-eval task on the bundled images. docs/serving.md has the command.
task: photos
dataset_path: json
dataset_kwargs:
  data_files: { test: benchmarks/data/misleading.jsonl }
test_split: test
output_type: generate_until
doc_to_visual: !function task.load_images
doc_to_text: !function task.build_prompt
doc_to_target: answer
generation_kwargs: { max_new_tokens: 32768, temperature: 0 }
metric_list:
  - { metric: exact_match, aggregation: mean, higher_is_better: true, ignore_case: true, ignore_punctuation: true }
