dataset_path: json
dataset_kwargs:
  data_files:
    test: questions.jsonl
test_split: test
description: "Question: What is the capital of Spain?\nAnswer: Madrid\n\n"
doc_to_text: "Question: {{question}}\nAnswer:"
