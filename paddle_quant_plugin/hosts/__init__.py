"""The patches and workarounds for each host: PaddleNLP, PaddleX, paddleocr and PaddleSlim."""
