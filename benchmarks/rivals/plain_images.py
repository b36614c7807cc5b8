"""A checkpoint on images, as its model card runs it: MODEL ROWS MAX_TOKENS BATCH.

Prints the answers as JSON, with the seconds that they took once the model was loaded.
"""

import json
import sys
import time
from pathlib import Path

from transformers import AutoModelForImageTextToText, AutoProcessor

source, file, max_tokens, batch = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])
processor = AutoProcessor.from_pretrained(source, do_image_splitting=False, padding_side="left")
model = AutoModelForImageTextToText.from_pretrained(source, dtype="float32")
chats = [
    [{"role": "user", "content": [{"type": "image", "path": row["image"]}, {"type": "text", "text": row["input"]}]}]
    for row in map(json.loads, file.read_text().splitlines())
]
started, cpu, outputs = time.perf_counter(), time.process_time(), []
for start in range(0, len(chats), batch):
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "processor_kwargs": {"padding": True}}
    inputs = processor.apply_chat_template(chats[start : start + batch], add_generation_prompt=True, **options)
    tokens = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
    outputs += processor.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
print(json.dumps({"outputs": outputs, "seconds": time.perf_counter() - started, "cpu": time.process_time() - cpu}))
