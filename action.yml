name: slmgate
description: Gate a small language model against its baseline, and fail the job when it may not ship.
branding:
  icon: shield
  color: red

inputs:
  model:
    description: The candidate, as a name from slmgate.yaml or a source.
    required: true
  suite:
    description: The suite to run.
    required: true
  baseline:
    description: A model, a run id or a packed run. By default, slmgate.lock or the config's gate.baseline.
    default: ""
  reference:
    description: Runs the device lane against this model, in place of the gate against a baseline.
    default: ""
  quantization:
    description: Builds the model as a GGUF of this type first, such as Q4_K_M, and checks that file. Needs the build extra.
    default: ""
  critical:
    description: More slices that may block, one to a line.
    default: ""
  fail-on:
    description: The mildest decision that fails the step, block or warn.
    default: block
  config:
    description: The path of slmgate.yaml, if it is not at the top of the repository.
    default: ""
  extras:
    description: The extras to install, separated by commas, such as llamacpp or transformers,canary.
    default: ""
  output:
    description: The folder for the reports and the built file.
    default: slmgate-report
  python-version:
    description: The Python that runs slmgate.
    default: "3.12"

outputs:
  decision:
    description: pass, warn, block or inconclusive. Empty when no decision was reached.
    value: ${{ steps.gate.outputs.decision }}
  status:
    description: The exit status of slmgate.
    value: ${{ steps.gate.outputs.status }}

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false

    - id: install
      name: Install slmgate
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        EXTRAS: ${{ inputs.extras }}
      run: |
        # On a self-hosted runner, this Python finds its libpython only through LD_LIBRARY_PATH.
        libraries=$(dirname "$(dirname "$PYTHON")")/lib
        export LD_LIBRARY_PATH=$libraries${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
        "$PYTHON" -m venv "$RUNNER_TEMP/slmgate"
        "$RUNNER_TEMP/slmgate/bin/pip" install --quiet --constraint "$GITHUB_ACTION_PATH/constraints.txt" \
          "$GITHUB_ACTION_PATH${EXTRAS:+[$EXTRAS]}"
        # Later steps get slmgate on their PATH, and keep their own python and libraries.
        mkdir -p "$RUNNER_TEMP/slmgate-bin"
        cat > "$RUNNER_TEMP/slmgate-bin/slmgate" << END
        #!/usr/bin/env bash
        export LD_LIBRARY_PATH=$(printf %q "$libraries")\${LD_LIBRARY_PATH:+:\$LD_LIBRARY_PATH}
        exec $(printf %q "$RUNNER_TEMP/slmgate/bin/slmgate") "\$@"
        END
        chmod +x "$RUNNER_TEMP/slmgate-bin/slmgate"
        echo "$RUNNER_TEMP/slmgate-bin" >> "$GITHUB_PATH"

    - id: gate
      name: Gate the model
      shell: bash
      env:
        MODEL: ${{ inputs.model }}
        SUITE: ${{ inputs.suite }}
        BASELINE: ${{ inputs.baseline }}
        REFERENCE: ${{ inputs.reference }}
        QUANTIZATION: ${{ inputs.quantization }}
        CRITICAL: ${{ inputs.critical }}
        FAIL_ON: ${{ inputs.fail-on }}
        CONFIG: ${{ inputs.config }}
        OUTPUT: ${{ inputs.output }}
      run: |
        # Messages quote data and model output, which the runner must not read as its own commands.
        token=$(openssl rand -hex 16)
        echo "::stop-commands::$token"
        trap 'echo "::$token::"' EXIT

        mkdir -p -- "$OUTPUT"
        rm -f -- "$OUTPUT"/{decision.json,report.html,summary.md,junit.xml}
        if [[ -n $QUANTIZATION ]]; then
          slmgate build --quantization="$QUANTIZATION" --output="$OUTPUT/model.gguf" -- "$MODEL"
          MODEL=$OUTPUT/model.gguf
        fi

        arguments=(gate)
        if [[ -n $REFERENCE ]]; then arguments=(device --reference="$REFERENCE"); fi
        if [[ -n $BASELINE ]]; then arguments+=(--baseline="$BASELINE"); fi
        if [[ -n $CONFIG ]]; then arguments+=(--config="$CONFIG"); fi
        while read -r slice; do
          if [[ -n $slice ]]; then arguments+=(--critical="$slice"); fi
        done <<< "$CRITICAL"

        status=0
        slmgate "${arguments[@]}" --suite="$SUITE" --fail-on="$FAIL_ON" --json \
          --html="$OUTPUT/report.html" --markdown="$OUTPUT/summary.md" --junit="$OUTPUT/junit.xml" \
          -- "$MODEL" > "$OUTPUT/decision.json" || status=$?

        if [[ -f $OUTPUT/summary.md ]]; then tee -a "$GITHUB_STEP_SUMMARY" < "$OUTPUT/summary.md"; fi
        {
          echo "decision=$(sed -nE 's/^  "decision": "([a-z]+)",$/\1/p' < "$OUTPUT/decision.json")"
          echo "status=$status"
        } >> "$GITHUB_OUTPUT"
        exit "$status"
