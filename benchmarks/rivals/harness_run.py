"""lm-eval's `hf` model in float32 on tasks in ./tasks: MODEL TASK[,TASK] BATCH_SIZE.

Prints the answers as JSON, with the seconds that the model took for them once it was loaded.
"""

import json
import sys
import time
from operator import itemgetter

from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager


class Timed(HFLM):
    seconds = cpu = 0.0

    def generate_until(self, requests):
        return self.timed(super().generate_until, requests)

    def loglikelihood(self, requests):
        return self.timed(super().loglikelihood, requests)

    def timed(self, method, requests):
        started, cpu = time.perf_counter(), time.process_time()
        answers = method(requests)
        self.seconds += time.perf_counter() - started
        self.cpu += time.process_time() - cpu
        return answers


source, tasks, batch_size = sys.argv[1:]
model = Timed(source, dtype="float32", device="cpu", batch_size=int(batch_size))
# Prompts that are given whole have their template already. Leaving out the built-in tasks saves lm-eval seconds.
manager, is_choice = TaskManager(include_path="tasks", include_defaults=False), tasks != "prompts"
result = simple_evaluate(
    model, tasks=tasks.split(","), task_manager=manager, apply_chat_template=is_choice, bootstrap_iters=0
)
samples = [one for task in tasks.split(",") for one in sorted(result["samples"][task], key=itemgetter("doc_id"))]
outputs = [sample["acc"] if is_choice else sample["filtered_resps"][0] for sample in samples]
print(json.dumps({"outputs": outputs, "seconds": model.seconds, "cpu": model.cpu}))
