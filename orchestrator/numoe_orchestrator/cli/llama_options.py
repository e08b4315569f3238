"""What numoe does with each option of llama-server, llama-cli and llama-bench, and with ik_llama.cpp's common ones.

`python -m numoe_orchestrator.cli.llama_manual` prints this table for the manual. This imports nothing that is slow.
"""

from typing import Literal, NamedTuple


class Option(NamedTuple):
    """A flag gets the first row that has it, and that fits the command and the flag's value."""

    outcome: Literal["works", "idle", "refused"]
    usage: str  # This has the spellings, and then a name for each value. A value in brackets may be left out.
    note: str = ""  # For a refused option, this says what to use instead.
    variable: str = ""  # LLAMA_ARG_ and this set the option. With a ! first, the variable sets it by being false.
    when: tuple[str, ...] = ()  # The row is for these values only.
    becomes: str | None = None  # These words take the place of the option and its value.
    command: str = ""  # The row is for this command only.

    @property
    def flags(self) -> list[str]:
        return [word for word in self.usage.split() if word.startswith("-")]

    @property
    def values(self) -> list[str]:
        return [word for word in self.usage.split() if not word.startswith("-")]


def _works(usage: str, variable: str = "", note: str = "") -> Option:
    return Option("works", usage, note, variable)


def _becomes(usage: str, words: str, *when: str, variable: str = "", command: str = "") -> Option:
    return Option("works", usage, "", variable, when, words, command)


def _idle(note: str, *usages: str, command: str = "") -> list[Option]:
    return _rows("idle", note, usages, command)


def _refused(note: str, *usages: str, command: str = "") -> list[Option]:
    return _rows("refused", note, usages, command)


def _idle_at(usage: str, *when: str, command: str = "") -> Option:
    return Option("idle", usage, "It is the default, or switches off what numoe lacks.", when=when, command=command)


def _rows(outcome: Literal["idle", "refused"], note: str, usages: tuple[str, ...], command: str) -> list[Option]:
    """A usage may end with a semicolon and its variable."""
    rows = []
    for text in usages:
        usage, _, variable = text.partition(";")
        rows.append(Option(outcome, usage, note, variable.strip(), command=command))
    return rows


_BENCH = [
    _becomes("--no-host [0|1]", "--host-buffers", "0", command="bench"),
    _becomes("--no-host [0|1]", "--no-host", command="bench"),
    _idle_at("-nopo --no-op-offload [0|1]", "0", command="bench"),
    _becomes("-nopo --no-op-offload [0|1]", "--no-host", command="bench"),
    _idle_at("-embd --embeddings 0|1", "0", command="bench"),
    *_refused("numoe times only prompts and generation.", "-embd --embeddings 0|1", command="bench"),
    *_refused("Use -o, and redirect standard output.", "-oe --output-err FORMAT", command="bench"),
    *_idle(
        "numoe has one way of doing this.",
        "-mmp --mmap [0|1]",
        "-dio --direct-io [0|1]",
        "-nkvo --no-kv-offload [0|1]",
        "-fmoe --fused-moe [0|1]",
        "-rtr --run-time-repack [0|1]",
        "-thp --transparent-huge-pages [0|1]",
        "-gr --graph-reuse [0|1]",
        "-mqkv --merge-qkv [0|1]",
        "-muge --merge-up-gate-experts [0|1]",
        "-w --warmup [0|1]",
        "--delay SECONDS",
        "--progress",
        command="bench",
    ),
    Option("works", "-p --n-prompt N,N", command="bench"),
    Option("works", "-n --n-gen N,N", command="bench"),
    Option("works", "-pg PP,TG", command="bench"),
    Option("works", "-d --n-depth N", command="bench"),
    Option("works", "-r --repetitions N", command="bench"),
    Option("works", "-o --output FORMAT", command="bench"),
]

_MODEL = [
    _works("-m --model FILE", "MODEL"),
    _works("-hf -hfr --hf-repo REPO", "HF_REPO"),
    _works("-hff --hf-file FILE", "HF_FILE"),
    _works("-hft --hf-token TOKEN"),
    _works("--offline", "OFFLINE"),
    _works("--lora FILE"),
    _works("--lora-scaled FILE:SCALE"),
    _works("--override-kv KEY=TYPE:VALUE"),
    _works("--rope-scaling KIND", "ROPE_SCALING_TYPE"),
    _works("--rope-scale N", "ROPE_SCALE"),
    _works("--rope-freq-base N", "ROPE_FREQ_BASE"),
    _works("--rope-freq-scale N", "ROPE_FREQ_SCALE"),
    _works("--yarn-orig-ctx N", "YARN_ORIG_CTX"),
    _works("--yarn-attn-factor N", "YARN_ATTN_FACTOR"),
    _works("--yarn-beta-slow N", "YARN_BETA_SLOW"),
    _works("--yarn-beta-fast N", "YARN_BETA_FAST"),
    _idle_at("--yarn-ext-factor N", "-1", "1"),
    *_refused("Use --rope-scaling linear for 0, or yarn for 1.", "--yarn-ext-factor N; YARN_EXT_FACTOR"),
    _idle_at("-gan --grp-attn-n N", "1"),
    *_refused("Use --rope-scaling.", "-gan --grp-attn-n N; GRP_ATTN_N"),
    *_refused(
        "Download the file, and name it with -m.",
        "-mu --model-url URL; MODEL_URL",
        "-dr --docker-repo NAME; DOCKER_REPO",
    ),
    *_refused(
        "Name the model with -hf.",
        "--gpt-oss-20b-default --gpt-oss-120b-default",
        "--fim-qwen-1.5b-default --fim-qwen-3b-default --fim-qwen-7b-default --fim-qwen-30b-default",
        "--fim-qwen-7b-spec --fim-qwen-14b-spec",
    ),
    _works("--models-dir PATH", "MODELS_DIR"),
    _works("--models-max N", "MODELS_MAX"),
    _works("--sleep-idle-seconds SECONDS"),
    *_refused("List the models under `models` in a deployment file.", "--models-preset PATH; MODELS_PRESET"),
    *_idle(
        "A model loads when a request names it, and the planner says what fits.",
        "--models-autoload --no-models-autoload",
        "--models-memory-margin N",
    ),
    *_refused("Adapters are merged at start-up. Leave out those that should not apply.", "--lora-init-without-apply"),
    *_refused(
        "numoe has no control vectors. Use a LoRA adapter.",
        "--control-vector FILE",
        "--control-vector-scaled FILE:SCALE",
        "--control-vector-layer-range START END",
    ),
    *_refused(
        "Use --override-kv ARCHITECTURE.expert_used_count=int:N.",
        "-ser --smart-expert-reduction K,T",
    ),
    *_refused("The model's file says how its experts are grouped. Leave it out.", "-ger --grouped-expert-routing"),
    *_refused(
        "numoe reads only text and images, and writes only text. Leave it out.",
        "--audio --video FILE",
        "-mv --model-vocoder FILE",
        "-hfv -hfrv --hf-repo-v REPO",
        "-hffv --hf-file-v FILE",
        "--vision-gemma-4b-default --vision-gemma-12b-default",
    ),
    _works("-mm --mmproj FILE", "MMPROJ"),
    _works("--no-mmproj", "!MMPROJ_AUTO"),
    _becomes("--no-mmproj-auto", "--no-mmproj"),
    _works("--image-max-tokens N", "IMAGE_MAX_TOKENS"),
    _works("--image FILE"),
    *_refused("Download the file, and name it with --mmproj.", "-mmu --mmproj-url URL; MMPROJ_URL"),
    *_idle(
        "An image encoder that came with the model is used, and runs on the first CPU worker.",
        "--mmproj-auto",
        "--mmproj-offload --no-mmproj-offload",
        "-mmdev --mmproj-device DEVICE",
        "--mtmd-batch-max-tokens -tm --threads-mtmd N",
    ),
    *_idle("An image gets at least the tokens that its model was trained with.", "--image-min-tokens N"),
    _works("--embedding --embeddings", "EMBEDDINGS"),
    _works("--pooling KIND", "POOLING", "Every kind but `none`."),
    _becomes("--rerank --reranking", "--pooling rank", variable="RERANKING"),
    *_idle("An embedding has length 1, unless its request says otherwise.", "--embd-normalize KIND"),
    *_refused("numoe embeds only with decoders, such as Qwen3-Embedding.", "--embd-gemma-default"),
    *_idle(
        "It belongs to a feature that numoe lacks, and that another option would switch on.",
        "-gaw --grp-attn-w N",
        "--video-fps --video-timestamp-interval --video-ffmpeg-dir --media-path VALUE",
        "--tts-use-guide-tokens",
        "--adaptive-decay --dynatemp-exp N",
    ),
]

_PLACEMENT = [
    _works("-t --threads N", "THREADS"),
    _works("-tb --threads-batch N"),
    _works("-C -cm --cpu-mask HEX"),
    _works("-Cr -cr --cpu-range LO-HI"),
    _works("-c --ctx-size N", "CTX_SIZE"),
    _works("-b --batch-size N", "BATCH"),
    _works("-ub --ubatch-size N", "UBATCH"),
    _works("-ctk --cache-type-k TYPE", "CACHE_TYPE_K"),
    _works("-ctv --cache-type-v TYPE", "CACHE_TYPE_V"),
    _works("--numa KIND", "NUMA"),
    _works("--repack", "REPACK"),
    _works("-nr --no-repack", "!REPACK"),
    _works("--no-host", "NO_HOST"),
    _becomes("--no-op-offload", "--no-host"),
    _works("--moe-cache-mib MIB", "MOE_CACHE_MIB"),
    _works("-ngl --gpu-layers --n-gpu-layers N", "N_GPU_LAYERS"),
    _works("-cmoe --cpu-moe", "CPU_MOE"),
    _works("-ncmoe --n-cpu-moe N", "N_CPU_MOE"),
    _works("-ot --override-tensor REGEX=TARGET", "OVERRIDE_TENSOR"),
    _works("-ts --tensor-split N,N", "TENSOR_SPLIT"),
    _becomes("-dev --device DEVICES", "--gpu none", "none"),
    _idle_at("-dev --device DEVICES", "auto"),
    *_refused("Use CUDA_VISIBLE_DEVICES, or -ts with a 0 for each GPU to leave out.", "-dev --device DEVICES; DEVICE"),
    Option("refused", "-sm --split-mode MODE", "Use -ts with a 0 for each GPU to leave out.", when=("none",)),
    _idle_at("-mg --main-gpu N", "0"),
    *_refused("Use CUDA_VISIBLE_DEVICES to put that GPU first.", "-mg --main-gpu N; MAIN_GPU"),
    *_refused("Use `numoe worker` on those hosts, and list them in a deployment file.", "--rpc SERVERS; RPC"),
    *_refused("Use -ot with a pattern for those blocks.", "-ncffn --n-cpu-ffn N; N_CPU_FFN"),
    *_refused("Use `numoe doctor`.", "--list-devices"),
    *_refused("Use `numoe plan`.", "--dry-run"),
    *_idle(
        "The planner decides this.",
        "-sm --split-mode MODE; SPLIT_MODE",
        "-fit --fit [on|off]; FIT",
        "-fitt --fit-target --fit-margin --gpu-fit-margin MIB; FIT_TARGET",
        "-fitc --fit-ctx N; FIT_CTX",
        "-kvo --kv-offload -nkvo --no-kv-offload; KV_OFFLOAD",
        "--op-offload",
        "--max-gpu -wgt --worst-graph-tokens N",
    ),
    *_idle(
        "numoe pins its threads and sets their polling itself.",
        "--cpu-strict --cpu-strict-batch --poll --poll-batch --prio --prio-batch N",
        "-Cb --cpu-mask-batch -Crb --cpu-range-batch CPUS",
        "--cpu-affinity",
        "--threads-http N; THREADS_HTTP",
    ),
    *_idle(
        "Weights are packed into the workers' own memory. --no-repack maps the file instead.",
        "--mlock; MLOCK",
        "--mmap -nmm --no-mmap; MMAP",
        "-dio --direct-io -ndio --no-direct-io; DIO",
        "-lm --load-mode MODE; LOAD_MODE",
        "-lzm --lazy-mode MODE",
        "-rtr --run-time-repack",
        "-thp --transparent-huge-pages",
        "-dexp --defer-experts -prexp --prefetch-experts",
        "--check-tensors -vq --validate-quants",
        "--warmup --no-warmup",
    ),
    *_idle(
        "The kernels have one way of doing this.",
        "-fa --flash-attn [on|off|auto]; FLASH_ATTN",
        "-no-fa --no-fa --no-flash-attn",
        "-mla --mla-use -amb --attention-max-batch N",
        "-fmoe --fused-moe -no-fmoe --no-fmoe --no-fused-moe",
        "-no-fug --no-fug --no-fused-up-gate -no-mmad --no-mmad --no-fused-mul-multiadd",
        "-gr --graph-reuse -no-gr --no-gr --no-graph-reuse -sas --scheduler-async",
        "-mqkv --merge-qkv -muge --merge-up-gate-experts -rcache --rope-cache",
        "-khad --k-cache-hadamard -vhad --v-cache-hadamard",
        "-ooae --offload-only-active-experts -no-ooae --no-offload-only-active-experts",
        "-cuda --cuda-params -op --offload-policy -grt --graph-reduce-type VALUE",
        "-bs --backend-sampling; BACKEND_SAMPLING",
    ),
    _works("--swa-full", "SWA_FULL"),
    *_idle(
        "All requests share one paged KV cache, which always keeps their prefixes.",
        "--swa-compress",
        "-dt --defrag-thold N; DEFRAG_THOLD",
        "-kvu --kv-unified -no-kvu --no-kv-unified; KV_UNIFIED",
        "-cb --cont-batching -nocb --no-cont-batching; CONT_BATCHING",
        "--cache-prompt --no-cache-prompt; CACHE_PROMPT",
        "--cache-reuse N; CACHE_REUSE",
        "-cram --cache-ram MIB; CACHE_RAM",
        "--cache-idle-slots --no-cache-idle-slots",
        "-ctxcp --ctx-checkpoints --swa-checkpoints N; CTX_CHECKPOINTS",
        "-cpent --checkpoint-every-n-tokens -cms --checkpoint-min-step --ctx-checkpoints-interval N",
        "-sps --slot-prompt-similarity N",
        "--prompt-cache FILE",
        "--prompt-cache-all --prompt-cache-ro",
    ),
    *_idle("A reply ends where the context does.", "--keep N", "--no-context-shift; !CONTEXT_SHIFT"),
    *_refused("A reply ends where the context does. Leave it out, and raise -c.", "--context-shift; CONTEXT_SHIFT"),
]

_DRAFTS = [
    _works("-md --model-draft --spec-draft-model FILE", "SPEC_DRAFT_MODEL"),
    _works("-hfd -hfrd --hf-repo-draft --spec-draft-hf REPO", "SPEC_DRAFT_HF_REPO"),
    _works("-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl N", "N_GPU_LAYERS_DRAFT"),
    _works("-cmoed --cpu-moe-draft --spec-draft-cpu-moe", "SPEC_DRAFT_CPU_MOE"),
    _works("-ncmoed --n-cpu-moe-draft --spec-draft-n-cpu-moe --spec-draft-ncmoe N", "SPEC_DRAFT_N_CPU_MOE"),
    _works("--draft-max --draft --draft-n --spec-draft-n-max N", "SPEC_DRAFT_N_MAX"),
    _works("--draft-min --draft-n-min --spec-draft-n-min N", "SPEC_DRAFT_N_MIN"),
    _becomes("--spec-type KINDS", "--draft-max 0", "none"),
    _becomes("--spec-type KINDS", "--mtp", "draft-mtp", "mtp"),
    *_idle(
        "numoe drafts by lookup, multi-token prediction and -md, as far as that pays. Drafts never change an answer.",
        "--spec-type KINDS; SPEC_TYPE",
        "--spec-default",
        "--spec-draft-p-min --draft-p-min --spec-draft-p-split --draft-p-split --spec-draft-sampling VALUE",
        "--spec-ngram-mod-n-min --spec-ngram-mod-n-max --spec-ngram-mod-n-match N",
        "--spec-ngram-simple-size-n --spec-ngram-simple-size-m --spec-ngram-simple-min-hits N",
        "--spec-ngram-map-k-size-n --spec-ngram-map-k-size-m --spec-ngram-map-k-min-hits N",
        "--spec-ngram-map-k4v-size-n --spec-ngram-map-k4v-size-m --spec-ngram-map-k4v-min-hits N",
        "--spec-ngram-size-n --spec-ngram-size-m --spec-ngram-min-hits N",
        "-lcs --lookup-cache-static -lcd --lookup-cache-dynamic FILE",
    ),
    *_idle(
        "A draft model runs on the served model's workers, with its context and types of KV cache.",
        "-cd --ctx-size-draft N",
        "-ctkd --cache-type-k-draft --spec-draft-type-k -ctvd --cache-type-v-draft --spec-draft-type-v TYPE",
        "-td --threads-draft --spec-draft-threads -tbd --threads-batch-draft --spec-draft-threads-batch N",
        "-Cd --cpu-mask-draft --spec-draft-cpu-mask -Crd --cpu-range-draft --spec-draft-cpu-range CPUS",
        "-Cbd --cpu-mask-batch-draft --spec-draft-cpu-mask-batch CPUS",
        "--cpu-strict-draft --spec-draft-cpu-strict --cpu-strict-batch-draft --spec-draft-cpu-strict-batch N",
        "--prio-draft --spec-draft-prio --prio-batch-draft --spec-draft-prio-batch N",
        "--poll-draft --spec-draft-poll --poll-batch-draft --spec-draft-poll-batch N",
        "-devd --device-draft --spec-draft-device DEVICES",
    ),
    *_refused(
        "Use draft.placement.override_tensor in a deployment file.",
        "-otd --override-tensor-draft --spec-draft-override-tensor REGEX=TARGET",
    ),
]

_SAMPLING = [
    _works("-n --predict --n-predict N", "N_PREDICT"),
    _works("-s --seed N"),
    _works("--temp --temperature N", "TEMPERATURE"),
    _works("--top-k N", "TOP_K"),
    _works("--top-p N", "TOP_P"),
    _works("--min-p N", "MIN_P"),
    _works("--typical --typical-p N"),
    _works("--top-nsigma --top-n-sigma N"),
    _works("--xtc-probability N"),
    _works("--xtc-threshold N"),
    _works("--repeat-penalty N", "REPEAT_PENALTY"),
    _works("--presence-penalty N", "PRESENCE_PENALTY"),
    _works("--frequency-penalty N", "FREQUENCY_PENALTY"),
    _works("--repeat-last-n N"),
    _works("--dry-multiplier N"),
    _works("--dry-base N"),
    _works("--dry-allowed-length N"),
    _works("--dry-penalty-last-n N"),
    _works("--dry-sequence-breaker TEXT"),
    _works("--mirostat N"),
    _works("--mirostat-lr N"),
    _works("--mirostat-ent N"),
    _works("--samplers A;B"),
    _works("--sampler-seq --sampling-seq LETTERS"),
    _works("-l --logit-bias TOKEN+BIAS"),
    _works("--diffusion-steps N"),
    _works("--diffusion-algorithm N"),
    _works("--diffusion-block-length N"),
    _works("--diffusion-eps X"),
    _works("--diffusion-alg-temp X"),
    _works("--diffusion-visual", note="Only for `run`."),
    _idle_at("--diffusion-cfg-scale X", "0", "0.0"),
    *_refused("numoe has no guidance by a second, masked prompt.", "--diffusion-cfg-scale X"),
    *_idle("Sampling at a temperature adds the same noise.", "--diffusion-add-gumbel-noise X"),
    _works("--ignore-eos"),
    _works("-r --reverse-prompt TEXT"),
    _works("--grammar GBNF"),
    _works("--grammar-file FILE"),
    _works("-j --json-schema JSON"),
    _works("-jf --json-schema-file FILE"),
    _idle_at("--dynatemp-range N", "0"),
    _idle_at("--adaptive-target N", "-1"),
    _idle_at("--tfs N", "1"),
    *_refused(
        "numoe lacks this sampler. Try --min-p or --xtc-probability.", "--dynatemp-range --adaptive-target --tfs N"
    ),
]

_CHAT = [
    _works("--chat-template JINJA", "CHAT_TEMPLATE"),
    _works("--chat-template-file FILE", "CHAT_TEMPLATE_FILE"),
    _works("--chat-template-kwargs JSON", "CHAT_TEMPLATE_KWARGS"),
    _works("--reasoning-format FORMAT", "THINK"),
    _works("--reasoning-budget N", "THINK_BUDGET"),
    _works("--reasoning-budget-message TEXT", "THINK_BUDGET_MESSAGE"),
    _works("--reasoning-effort LEVEL", "REASONING_EFFORT"),
    _works("-rea --reasoning on|off|auto", "REASONING"),
    _works("--prefill-assistant", "PREFILL_ASSISTANT"),
    _works("--no-prefill-assistant", "!PREFILL_ASSISTANT"),
    *_idle("The model's Jinja template is always used.", "--jinja; JINJA", "--no-skip-chat-parsing"),
    *_refused("Leave it out, or give another template with --chat-template-file.", "--no-jinja; !JINJA"),
    *_refused("Use --reasoning-format none, and offer no tools.", "--skip-chat-parsing; SKIP_CHAT_PARSING"),
    *_refused(
        "Set the template's own variable for that with --chat-template-kwargs.",
        "--reasoning-preserve; REASONING_PRESERVE",
        "--no-reasoning-preserve; !REASONING_PRESERVE",
    ),
    *_refused("Ask /completion for return_tokens, and /detokenize those.", "-sp --special"),
    *_refused("Build the prompt with /tokenize, and send it to /completion.", "--spm-infill"),
]

_SERVER = [
    _works("--host HOST", "HOST"),
    _works("--port N", "PORT"),
    _works("-a --alias NAME", "ALIAS"),
    _works("-np --parallel N", "N_PARALLEL"),
    _works("--api-key KEY"),
    _works("--api-key-file FILE", "API_KEY_FILE"),
    _works("--slot-save-path PATH", note="This is --cache-dir. Prompts are saved and restored by themselves."),
    _works("--ssl-cert-file FILE", "SSL_CERT_FILE"),
    _works("--ssl-key-file FILE", "SSL_KEY_FILE"),
    _idle_at("--cors-origins ORIGINS", "localhost"),
    _works("--cors-origins --cors-origin ORIGINS", "CORS_ORIGINS"),
    _works("--metrics", "ENDPOINT_METRICS"),
    _works("--slots", "ENDPOINT_SLOTS"),
    _works("--no-slots", "!ENDPOINT_SLOTS"),
    _works("--log-disable"),
    _becomes("--log-jsonl", "--log-format json"),
    _works("--ui --webui", "UI"),
    _works("--no-ui --no-webui", "!UI"),
    *_idle(
        "numoe's page is its own, and keeps its settings in the browser.",
        "--ui-config --webui-config --ui-config-file --webui-config-file --path VALUE",
        "--no-ui-mcp-proxy --no-webui-mcp-proxy -no-ag --no-agent",
    ),
    *_idle(
        "numoe's HTTP server has fixed settings here.",
        "-to --timeout SECONDS; TIMEOUT",
        "--sse-ping-interval SECONDS",
        "--props; ENDPOINT_PROPS",
        "--tags TEXT",
        "--cors-methods --cors-headers LIST",
        "--cors-credentials --no-cors-credentials",
    ),
    *_idle(
        "numoe has one log, on standard error, which never holds a prompt.",
        "-v --verbose --log-verbose --verbose-prompt --minilog",
        "-lv --verbosity --log-verbosity N",
        "--log-file --log-prompts-dir PATH",
        "--log-colors [on|off|auto]",
        "--log-prefix --no-log-prefix --log-timestamps --no-log-timestamps --no-log-jsonl",
        "--perf --no-perf",
    ),
    *_refused("Put a reverse proxy in front.", "--api-prefix PREFIX; API_PREFIX", "--reuse-port; REUSE_PORT"),
    *_refused("Use a tunnel such as ssh -R.", "--connect; CONNECT", "--connect-code CODE"),
    *_refused(
        "numoe runs no tools. Give them to the client.",
        "--tools TOOLS; TOOLS",
        "--tools-runtime --mcp-servers-config --mcp-servers-json VALUE",
        "-ag --agent; AGENT",
        "--ui-mcp-proxy --webui-mcp-proxy",
    ),
    *_refused("Use `numoe --help` or `numoe --version`.", "--usage --version --license --completion-bash"),
    *_refused("Use `hf cache ls`.", "-cl --cache-list"),
]

_TERMINAL = [
    _works("-p --prompt TEXT"),
    _works("-f --file FILE", note="It names a deployment file. For a prompt, use --prompt-file."),
    _works("-sys --system-prompt TEXT"),
    _works("-sysf --system-prompt-file FILE"),
    _works("-e --escape"),
    _works("-cnv --conversation -i --interactive -if --interactive-first"),
    _works("-no-cnv --no-conversation"),
    _works("-st --single-turn"),
    *_idle(
        "The chat has one look, and takes a pasted text as one turn.",
        "--no-escape --simple-io -mli --multiline-input",
        "-co --color [on|off|auto]",
        "--display-prompt --no-display-prompt --show-timings --no-show-timings",
        "-ptc --print-token-count N",
    ),
    *_refused("Use --prompt-file, with UTF-8 text.", "-bf --binary-file FILE"),
    *_refused("Use --chat-template-file.", "--in-prefix --in-suffix TEXT", "--in-prefix-bos"),
]

SECTIONS = {
    "The model": _MODEL,
    "Placement and memory": _PLACEMENT,
    "Drafts": _DRAFTS,
    "Sampling": _SAMPLING,
    "Templates and reasoning": _CHAT,
    "The server": _SERVER,
    "The terminal": _TERMINAL,
    "llama-bench": _BENCH,
}

# The rows for one command come first, so that they take precedence.
OPTIONS = sorted((option for rows in SECTIONS.values() for option in rows), key=lambda option: not option.command)
