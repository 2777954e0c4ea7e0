"""The patches and workarounds for each host library: PaddleNLP, PaddleX, paddleocr and PaddleSlim."""
