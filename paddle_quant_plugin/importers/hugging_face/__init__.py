"""What it takes to run a Hugging Face checkpoint on PaddleNLP's classes as transformers runs it."""
