# What each key of slmgate.yaml means, for docs/config.md. Types and defaults come from the classes in slmgate.config.
ModelSpec:
  source: A path, Hub id or URL. See [Models](models.md).
  backend: By default the source decides.
  unpinned: Accepts a server of unknown weights.
  training_data: Files or folders to [search for evaluation examples](datasets.md#overlap-with-training-data).
  tasks: This model's own `system`, `prompt`, `fewshot`, `decoding`, `constrain`, `grammar` or `choose`, by task.
TaskSpec:
  data: A [dataset](datasets.md) or a [file](files.md).
  columns: Which columns of the data to read.
  system: The system prompt, in place of the example's own.
  prompt: A Jinja template over `input` and the example's other keys.
  fewshot: A file of solved examples, shown as earlier turns.
  decoding: How answers are generated.
  schema: A JSON Schema file, for the metric `schema_valid`.
  constrain: Decodes under the schema.
  grammar: Decodes under this GBNF file.
  allow_wrapping: JSON in a code fence or in prose counts as valid.
  choose: Answers with the [most likely label or option](scorers.md#choosing-by-likelihood).
  scorers: See [Scorers](scorers.md). By default the data decides.
  logprobs: Gives scorers the answer's log-probabilities.
  confidence: Adds [metrics of calibration](scorers.md#confidence).
  repeats: Samples for each example, which are averaged before pairing. It needs a temperature.
  episode: Plays each example as an [episode](tool-calls.md#episodes) of several steps.
  variants: Adds [variants](gate.md#robustness) of each example, such as `[typos, case]`.
  variant_seed: Another seed gives other variants.
  cluster: The key of an example, or a slice prefix such as `document:`, that ties several examples to one source.
  smoke: Runs first, on all examples and without any model's own prompt, and stops the suite if its score collapses.
  gate: Keys of the policy that differ for this task.
ColumnsSpec:
  id: The column of ids.
  input: The column of inputs.
  expected: The column of right answers.
  slices: Columns that give the slices `COLUMN:VALUE`.
  rows: The path to the list of rows in a JSON or YAML document.
  header: The column names of a table that has none.
  sheet: The sheet of a workbook.
  separator: The separator of a CSV file, or `tab`.
  encoding: The text's encoding, such as `cp1250`.
  ignore: Columns that are unused on purpose.
Decoding:
  max_tokens: The most tokens of an answer.
  temperature: 0 is greedy.
  top_p: The probability mass to sample from.
  top_k: The most tokens to sample from. 0 is no limit.
  min_p: The lowest probability to sample, relative to the highest.
  seed: The seed for sampling.
  stop: Texts that end an answer.
  repetition_penalty: By default the checkpoint's or the server's own. It covers the prompt and the answer.
ChooseSpec:
  among: What [`choose`](scorers.md#choosing-by-likelihood) scores. Alone, it is the short form.
  per_character: Divides each log-likelihood by its text's length, like lm-eval's `acc_norm`. Without it, short texts have an advantage.
  delimiter: "The text before each choice. By default it is a space with `chat_template: plain`, and otherwise nothing."
ConfidenceSpec:
  threshold: The lowest confidence at which your product uses an answer.
  bins: The number of equal ranges in which the calibration error is computed.
EpisodeSpec:
  score: "What must be right: `answer`, `calls`, `state`, or a list of these."
  turns: With `last`, the model answers only the user's last turn.
  history: With `gold`, each turn starts from the example's earlier replies, and not from the model's own.
  max_steps: The most replies of the model in one turn of the user.
  execute: The tools' functions, as for [tool calls](tool-calls.md#executing-calls).
  arguments: "[Comparators](scorers.md#fields) for the arguments of calls."
SuiteSpec:
  tasks: Names from `tasks`, `smoke`, or a fetched dataset.
  split: "`dev`, `heldout` or `all`."
  limit: The most examples of each task.
  canary: A list of [public benchmarks](gate.md#public-benchmarks), or the keys below.
  gate: May loosen `max_unproven_drop` for pull requests. Such a gate does not count for a promotion.
CanarySpec:
  tasks: The harness's tasks, groups or tags. The tasks of a group become slices.
  limit: The items of each task, from its start. By default it is the suite's.
  fewshot: Solved items before each question. By default the task decides.
  task_folder: A folder with your own task files. Their Python code runs with your permissions.
  metric: The metric that is the score. By default it is the first mean over items.
  max_drop: The drop to tolerate. By default it is the gate's.
  block: A clear drop blocks, where it would only warn.
Policy:
  baseline: A model's name or source. A task's own `gate` cannot set it.
  critical: Slices that are held to `max_drop`, beside `overall`.
  metrics: Metrics that are held to `max_drop`, beside `score`.
  lower_is_better: Metrics that count faults, beside those that the scorers name. A floor on one is a ceiling.
  floors: The lowest overall value of each metric. Valid JSON has [a default floor](checks.md#floor).
  ranges: Each metric's `[lowest, highest]` in [files of scores](files.md#files-of-scores), if it is not 0 to 1.
  max_drop: The drop to tolerate.
  min_slice: The fewest examples for a verdict.
  slices: "`max_drop` and `min_slice` by slice. A name wins over a pattern, and no pattern covers `overall`."
  max_false_block: The highest chance of blocking an equal model. 1 turns the correction for many rows off.
  max_overlap: The share of contaminated examples that only warns.
  max_unproven_drop: Every critical `overall` row must rule out a drop of this size.
  block_any_slice: A shown drop of this size blocks in any slice, class or field. A critical slice must rule it out.
  max_drift: A shown drop of this size from the best promoted model blocks.
  incident_pass: The score that passes an incident. A fall of 0.5 to below it also counts as a new failure.
  method: "`bootstrap` gives every row the plain percentile bootstrap."
  strict: Every critical row must rule out a drop beyond `max_drop`.
  seed: The seed for resampling, and for the order in which examples are visited.
DeviceSpec:
  budgets: Limits that block.
  targets: The [devices](device.md#targets) that you ship on, by name.
  sustained_seconds: The length of a run without a pause. For this and each size below, 0 leaves the measurement out.
  cooling_seconds: The longest rest before a timing. It ends when nothing throttles, and the temperature is below 45 °C or stops falling.
  timed_requests: Requests to time, each warm and cold.
  noise_examples: Examples for the noise floor.
  divergence_examples: Examples of each task for the divergence.
  context_examples: Examples to pad to the context limit.
  context: That limit, if it is not the runtime's.
Budgets:
  min_agreement: The share of each task's outputs that equal the reference's.
  min_field_agreement: The same for JSON fields.
  min_top_token_agreement: The same for the most likely token.
  max_kl: The mean KL divergence, in nats per token.
  max_load_seconds: The time until the runtime answers.
  max_first_token_seconds: The 95th percentile of the time to the first token, cold.
  max_warm_first_token_seconds: The same, warm.
  min_prompt_tokens_per_second: The speed of reading a prompt.
  min_decode_tokens_per_second: The speed of writing an answer.
  max_memory_mb: The peak memory. A megabyte is 1,000,000 bytes.
  max_gpu_memory_mb: The peak memory on the GPU.
  max_file_mb: The size of the weights.
  max_bits_per_weight: The same, for each weight.
  min_sustained_ratio: The speed at the end of a long run, over that at its start.
TargetSpec:
  target: "`ssh://[USER@]HOST[:PORT]` or `adb://[SERIAL]`."
  binary: Its llama-server.
  flags: That server's flags.
  context: That server's context, in tokens.
  budgets: Budgets that differ from the general ones.
