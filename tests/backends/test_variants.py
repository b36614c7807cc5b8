"""Adapters on one base share a worker."""

import psutil
import pytest
from support.asking import ask, texts
from support.tiny_models import plain_texts, saved, tiny_model

from slmgate.backends.checkpoint import Checkpoint
from slmgate.backends.embedded import torch_model

pytestmark = pytest.mark.weights

REQUESTS = [ask("One request."), ask("Another request.")]


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """The folder and the answers of a base and two adapters. The first overwrites the base's embeddings too."""
    import peft
    import torch

    root = tmp_path_factory.mktemp("family")
    found = {saved(tiny_model("llama"), root / "base"): plain_texts(tiny_model("llama"), REQUESTS)}
    for seed in (1, 2):
        model = tiny_model("llama")
        torch.manual_seed(seed)
        if seed == 1:
            model.get_input_embeddings().weight.data.normal_()
        tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
        tuned.save_pretrained(root / f"adapter-{seed}", save_embedding_layers=seed == 1)
        found[root / f"adapter-{seed}"] = plain_texts(tuned.eval(), REQUESTS)
    assert len({tuple(answers) for answers in found.values()}) == 3
    return found


def test_variants_run_in_one_process_which_ends_with_the_last_of_them(backend, family):
    base, first, second = family
    models = {folder: backend("transformers", folder, base=str(base)) for folder in (first, second)}
    models[base] = backend("transformers", base)
    never_run = backend("transformers", base, adapter=str(first))
    processes = set()
    for folder, model in models.items():
        assert texts(model, REQUESTS) == family[folder]
        processes.add(model.process_id())
        model.close()
    (process,) = processes
    assert psutil.pid_exists(process)
    never_run.close()
    assert not psutil.pid_exists(process)


def test_the_base_is_read_once_and_again_when_it_has_changed(family, tmp_path, monkeypatch):
    reads, read = [], torch_model._load_base
    monkeypatch.setattr(torch_model, "_kept_bases", {})
    monkeypatch.setattr(torch_model, "_load_base", lambda *args, **options: reads.append(1) or read(*args, **options))
    _, first, second = family
    for seed, adapter, count in ((0, first, 1), (0, second, 1), (5, second, 2)):
        checkpoint = Checkpoint(saved(tiny_model("llama", seed), tmp_path), adapter)
        torch_model.load_checkpoint(checkpoint, dtype="float32", trust_remote_code=False, keep_base=True)
        assert len(reads) == count
