include: common.yml
task: quiz_generation
output_type: generate_until
doc_to_target: " {{choices[answer]}}"
generation_kwargs:
  until: ["\n"]
  do_sample: false
  temperature: 0
  max_gen_toks: 12
metric_list:
  - metric: exact_match
