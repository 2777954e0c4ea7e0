"""What is measured. Each class runs in a worker process, under the product's Python or that of the peers."""
