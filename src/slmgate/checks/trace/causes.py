"""Why a step does harm, as far as the prompts, the outputs and the two identities show."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import closing

from msgspec.structs import replace

from slmgate.backends.checkpoint import Checkpoint
from slmgate.backends.embedded.backend import Embedded
from slmgate.checks.device.agreement import said
from slmgate.checks.trace.steps import Hop
from slmgate.data.images import image_key
from slmgate.data.presentation import input_text
from slmgate.records import Example, Generation, Identity, Prompting
from slmgate.results.trace import Cause
from slmgate.runs.doctor import compare_prompts
from slmgate.runs.model import Model

_FEWEST_EXAMPLES = 3
_FEWEST_CUT_TOKENS, _LEAST_CUT_SHARE = 8, 0.1
_MOST_AGREEMENT_WITHOUT_ADAPTER = 2 / 3  # Running the base is slow, so it takes a good reason.
_BITS = {"float32": 32, "float16": 16, "bfloat16": 16}


def faults(step: Hop, settled: Collection[str], knows_weights: bool) -> list[Cause]:
    """Mistakes that are certain. Each is harm even if these examples show no drop. The likeliest root comes first.

    Args:
        step: The step, whose models have run.
        settled: The kinds of difference between prompts that need not be looked for again.
        knows_weights: Whether the weights have shown how much of the adapter is there.
    """
    prompts = [cause for cause in _changed_prompts(step) if cause.kind not in settled]
    found = [*_blind(step), *(() if knows_weights else _lost_adapter(step))]
    found += [*_cut_prompts(step), *_smaller_context(step), *prompts]
    return found or list(_stops_elsewhere(step))


def likely_cause(step: Hop, rounded_in: str | None) -> Cause:
    """For a drop without a certain mistake: the most telling thing that the step changed."""
    old, new = step.old.identity, step.new.identity
    if keys := _changed_prompting(step):
        return Cause(kind="prompting", message=f"The config gives the two stages different prompting: {keys}.")
    shown = [
        (a.prompt_tokens, b.prompt_tokens) for _, a, b in _with_images(step) if a.prompt_tokens and b.prompt_tokens
    ]
    if resized := next(((a, b) for a, b in shown if abs(a - b) > _LEAST_CUT_SHARE * a), None):
        message = "The stages tile or resize images differently: a prompt of {:,} tokens becomes one of {:,}."
        return Cause(kind="images", detail="tiling", message=message.format(*resized))
    if length := next((finding for finding in step.diagnosis.findings if finding.kind == "length"), None):
        return Cause(kind="length", message=f"{length.message} The chat templates probably differ.")
    if rounded_in:
        return Cause(kind="precision", detail="merge", message=f"The merge in {rounded_in} lost a part of the update.")
    penalties = [side.settings.get("repetition_penalty", 1) for side in (old, new)]
    if penalties[0] != penalties[1]:
        message = "The repetition penalty goes from {:g} to {:g}. Set `decoding.repetition_penalty` for both."
        return Cause(kind="prompting", message=message.format(*penalties))
    first, second = ((side.weights_sha256, side.adapter_sha256) for side in (old, new))
    same_weights = old.weights_sha256 is not None and first == second
    before, after = _bits(old), _bits(new)
    # Two runtimes count the bits of one file a little differently. One may also quantize a file as it loads it.
    if after and (after < before - 1 if before else after < 15 and not same_weights):
        start = f"from {before:g} " if before else ""
        change = f"The weights go {start}to {after:g} bits each, and no fault was found in the files or the prompts."
        if after < 15:
            return Cause(kind="quantization", message=change)
        return Cause(kind="precision", message=f"{change} Try F32, or BF16 if the values overflow.")
    if same_weights:
        message = f"The weights are the same, so the cause is the runtime ({new.backend}) or its settings."
        return Cause(kind="runtime", message=message)
    if new.backend != old.backend:
        message = f"The runtime changes from {old.backend} to {new.backend}. The cause is that or the conversion."
        return Cause(kind="runtime", message=message)
    return Cause(kind="weights", message="The weights differ, and nothing else was found.")


def _bits(identity: Identity) -> float | None:
    if not identity.quantization:
        return _BITS.get(identity.settings.get("dtype", ""))
    found = identity.quantization
    loaded_in = next((bits for bits in (4, 8) if found.get(f"load_in_{bits}bit")), None)
    return found.get("bits_per_weight") or found.get("bits") or loaded_in


def _changed_prompting(step: Hop) -> str:
    manifests = [(pair.baseline.manifest, pair.candidate.manifest) for pair in step.pairs]
    both = [(old.prompting, new.prompting) for old, new in manifests if old and new]
    return ", ".join(
        key for key in Prompting.__struct_fields__ if any(getattr(a, key) != getattr(b, key) for a, b in both)
    )


def _changed_prompts(step: Hop) -> Iterator[Cause]:
    """What the old stage has wrong by itself is not this step's doing. A bare length is too weak to be certain."""
    old = step.tracer.prompts[step.old]
    inherited = {finding.kind for finding in compare_prompts(step.tracer.probes, old, old).findings} | {"length"}
    for finding in step.diagnosis.findings:
        if finding.kind not in inherited:
            yield Cause(kind=finding.kind, message=finding.message, before=finding.baseline, after=finding.candidate)


def _with_images(step: Hop) -> list[tuple[Example, Generation, Generation]]:
    """Each example that has images, with both stages' first answers to it."""
    outcomes = (both for pair in step.pairs for both in pair.outcomes if all(one.generations for one in both))
    firsts = ((new.example, old.generations[0], new.generations[0]) for old, new in outcomes)
    return [
        (example, old, new) for example, old, new in firsts if image_key(example) and not (old.failed or new.failed)
    ]


def _blind(step: Hop) -> Iterator[Cause]:
    by_text = defaultdict(list)
    for example, old, new in _with_images(step):
        by_text[input_text(example)].append((said(old), said(new)))
    counts = [(len({old for old, _ in both}), len({new for _, new in both})) for both in by_text.values()]
    most = max((old for old, _ in counts), default=0)
    if most > _FEWEST_EXAMPLES and all(new == 1 for _, new in counts):
        message = f"The answers of {step.new.name} do not depend on the image. It gives one answer to a question"
        yield Cause(kind="images", detail="blind", message=f"{message} to which {step.old.name} gives {most}.")


def _cut_prompts(step: Hop) -> Iterator[Cause]:
    counts = [(old.prompt_tokens, new.prompt_tokens) for old, new in step.answers]
    known = [(sent, read) for sent, read in counts if sent and read and read > 1]  # 1 is some servers' placeholder.
    kinds = {finding.kind for finding in step.diagnosis.findings}
    if not known or "tokenizer" in kinds or _changed_prompting(step) or _with_images(step):
        return
    # Another template takes the same number of tokens from every prompt, and a cut does not.
    losses = {sent - read for sent, read in known}
    template = min(losses) if "template" in kinds or max(losses) - min(losses) <= 1 else 0
    cut = [(s, r) for s, r in known if s - r - max(template, 0) > max(_FEWEST_CUT_TOKENS, _LEAST_CUT_SHARE * s)]
    if cut:
        sent, read = max(cut)
        yield Cause(
            kind="cut-prompts",
            message=f"{step.new.name} cuts {len(cut):,} of {len(known):,} prompts. The longest has {sent:,} tokens, "
            f"and it read {read:,}. Raise its context size.",
        )


def _smaller_context(step: Hop) -> Iterator[Cause]:
    overflows = [(old.finish_reason, new.finish_reason) for old, new in step.answers]
    if refused := sum(new == "context_overflow" != old for old, new in overflows):
        message = f"{refused:,} of {len(overflows):,} prompts no longer fit in the context of {step.new.name}."
        yield Cause(kind="context", message=message)


def _stops_elsewhere(step: Hop) -> Iterator[Cause]:
    """A server does not report its stop tokens, but its answers show them. Noise does this to a few answers only."""
    if len(step.greedy_pairs) < len(step.pairs) or _changed_prompting(step):
        return
    texts = [(said(old), said(new)) for old, new in step.answers if old.finish_reason == "stop" and said(old)]
    differing = [(old, new) for old, new in texts if new and new != old]
    counts = {
        "go on after": sum(new.startswith(old) for old, new in differing),
        "stop before": sum(old.startswith(new) for old, new in differing),
    }
    for verb, count in counts.items():
        if count >= max(_FEWEST_EXAMPLES, len(texts) / 2):
            yield Cause(
                kind="stop-token",
                message=f"{count:,} of {len(texts):,} answers of {step.new.name} {verb} the point where "
                f"{step.old.name} stops. Check its stop tokens and its token limit.",
            )


def _lost_adapter(step: Hop) -> Iterator[Cause]:
    old, new = step.old.identity, step.new.identity
    if not old.adapter_sha256 or new.adapter_sha256:
        return
    if old.weights_sha256 == new.weights_sha256:
        yield Cause(kind="lost-adapter", message=f"{step.new.name} has the weights of the base, without the adapter.")
    elif step.agreement and step.agreement.rate < _MOST_AGREEMENT_WITHOUT_ADAPTER and (base := _base_of(step)):
        changed = like_base = like_adapter = 0
        tasks = {task.name: task for task in step.tracer.project.tasks}
        with closing(base):
            for pair in step.greedy_pairs:
                both = [both for both in pair.outcomes if all(outcome.generations for outcome in both)]
                requests = [base.requests(tasks[pair.task], [tuned.example])[0] for tuned, _ in both]
                for (tuned, merged), plain in zip(both, base.generate(requests), strict=True):
                    first, second = said(tuned.generations[0]), said(merged.generations[0])
                    if not plain.failed and said(plain) != first:
                        changed += 1
                        like_base += second == said(plain)
                        like_adapter += second == first
        if like_base >= max(_FEWEST_EXAMPLES, changed / 3, 3 * like_adapter):
            yield Cause(
                kind="lost-adapter",
                message=f"The adapter is lost. It changes {changed:,} of the base's answers, and {step.new.name} "
                f"gives the base's answer in {like_base:,} of them.",
            )


def _base_of(step: Hop) -> Model | None:
    """The old stage without its adapter."""
    tuned = step.old
    if not (isinstance(tuned.backend, Embedded) and isinstance(files := tuned.backend.files(), Checkpoint)):
        return None
    options = {key: value for key, value in tuned.spec.options.items() if key not in ("base", "adapter", "revision")}
    options["chat_template"] = step.new.identity.chat_template or tuned.identity.chat_template
    spec = replace(tuned.spec, source=str(files.base), options=options)
    return step.tracer.project.open_model(f"the base of {tuned.name}", spec, tuned.place)
