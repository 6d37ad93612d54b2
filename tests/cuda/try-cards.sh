#!/bin/sh
# usage: try-cards.sh [--quick] [--step first|full|again] [RESULTS]
# Runs from the bundle that bundle.sh makes; share/doc/cuda.md describes the steps. It goes on after
# a failure. RESULTS is a new folder for the reports, which also go into RESULTS.tar.gz.
# shellcheck disable=SC2317 # most functions are called through `check`
set -u

here=$(cd "$(dirname "$0")" && pwd)
step=first quick=''
while :; do
    case ${1-} in
    --quick) quick=yes && shift ;;
    --step) step=${2-} && shift && shift ;;
    *) break ;;
    esac
done
case $step in
first | full | again) ;;
*) echo "the step must be first, full or again" >&2 && exit 2 ;;
esac
results=${1:-quench-results}
mkdir "$results" || exit 2
results=$(cd "$results" && pwd)
work=$(mktemp -d "$results.work.XXXXXX") || exit 2
watcher=''
trap '[ -z "$watcher" ] || kill "$watcher"; rm -rf "$work"' EXIT
trap 'exit 130' INT TERM
export QUENCH_DB="$results/runs.db" XDG_CACHE_HOME="$work/cache" CUDA_DEVICE_ORDER=PCI_BUS_ID

# Seconds for Llama-3.1-8B on one H100.
aim_gptq=30 aim_best=60
if [ -z "$quick" ]; then
    depth=--thorough methods="rtn hqq imatrix gptq qqq best" few="--samples 16 --seq-len 256"
    samples=128 length=2048 vocabulary=128256 all_layers=32 tight=11G tight_experts=4G
    llama='"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32,
        "num_key_value_heads": 8'
    qwen='"hidden_size": 2048, "intermediate_size": 6144, "moe_intermediate_size": 768,
        "num_experts": 128, "num_experts_per_tok": 8, "num_attention_heads": 32,
        "num_key_value_heads": 4, "head_dim": 128'
else
    depth='' methods=gptq few="--samples 4 --seq-len 64"
    samples=4 length=32 vocabulary=320 all_layers=6 tight=1500M tight_experts=1500M
    llama='"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2'
    qwen=$llama', "moe_intermediate_size": 128, "num_experts": 2, "num_experts_per_tok": 1,
        "num_key_value_heads": 1, "head_dim": 64'
fi

# A script, so that other programs can start it.
quench=$work/quench
cat >"$quench" <<'END'
#!/bin/sh
libraries=$BUNDLE/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
[ -z "${OWN_LIBC-}" ] ||
    exec "$BUNDLE/libc/loader" --library-path "$BUNDLE/libc:$libraries" "$BUNDLE/quench" "$@"
LD_LIBRARY_PATH=$libraries exec "$BUNDLE/quench" "$@"
END
chmod +x "$quench"
export BUNDLE="$here"
"$quench" --version >/dev/null 2>&1 || export OWN_LIBC=1

# ---- Reporting ----

say() {
    echo "$*" | tee -a "$results/summary.txt"
}

# check NAME COMMAND...: what the command prints is its finding; its errors go to NAME.log.
failures=0
check() {
    title=$1 verdict=ok
    shift
    "$@" >"$work/finding" 2>"$results/$title.log" || verdict=FAILED
    say "$(printf '%-7s %-26s' "$verdict" "$title") $(cat "$work/finding")"
    [ $verdict = ok ] && return
    failures=$((failures + 1))
    tail -n 3 "$results/$title.log" | tee -a "$results/summary.txt"
    return 1
}

skip() {
    say "$(printf '%-7s %-26s' skipped "$1") $2"
}

# values KEY FILE: each value of that key in a JSON report. `value` gives the first.
values() {
    grep -o "\"$1\": *\"\{0,1\}[^\",}]*" "$2" | sed 's/^"[^"]*": *"\{0,1\}//'
}

value() {
    values "$@" | head -n 1
}

holds() {
    awk "BEGIN { exit !($1) }"
}

since() {
    awk -v start="$1" -v now="$(date +%s.%N)" 'BEGIN { printf "%.1f", now - start }'
}

# ---- The card ----

versions() {
    for command in "$quench --version" "uname -a" "ldd --version" lscpu "free -g" "df -h $work" \
        nvidia-smi "nvidia-smi -q" "nvcc --version"; do
        echo "\$ $command"
        $command 2>&1
    done >"$results/versions.txt"
    "$quench" --version
}

self_test() {
    "$quench" doctor --json ${1:+"$1"} >"$results/doctor.json" || return
    grep -o '"\(cards_\)\{0,1\}problem": *"[^"]*' "$results/doctor.json" | head -n 1
    values usable "$results/doctor.json" >"$work/usable"
    grep -q true "$work/usable" && ! grep -q false "$work/usable" &&
        echo "at most $(values tolerance_used "$results/doctor.json" | sort -g | tail -n 1) of a tolerance"
}

# A card that is refused is used all the same, to learn the most from one visit.
examine() {
    check self-test self_test "$@" || export QUENCH_SKIP_SELF_TEST=1
    cards=$(values device "$results/doctor.json" | paste -sd, -)
}

benchmark() {
    "$quench" doctor --benchmark >"$results/benchmark.txt" &&
        grep -q 'Speed of cuda' "$results/benchmark.txt" && echo "see benchmark.txt"
}

sanitize() {
    timeout 180 compute-sanitizer --target-processes all --error-exitcode 1 "$quench" doctor >&2
}

build_kernels() {
    target=sm_$(value capability "$results/doctor.json" | tr -d .)
    nvcc -fatbin -std=c++17 --fmad=false -arch="$target" -I"$here/source" \
        -o "$work/kernels.fatbin" "$here/source/kernels/cuda/kernels.cu" >&2 &&
        export QUENCH_CUDA_KERNELS="$work/kernels.fatbin" && echo "for $target"
}

# ---- The sample model, on the cards and on the CPU ----

# divergence METHOD DEVICE: converts and evaluates there, and prints the KL divergence.
divergence() {
    name=$1-$(echo "$2" | tr -d :,)
    case $1 in
    qqq | hqq) format=$1 ;;
    *) format=compressed-tensors ;;
    esac
    # shellcheck disable=SC2086
    "$quench" run "$work/sample" -o "$work/$name" --method "$1" --format "$format" $few \
        --device "$2" --no-reuse --quiet --json >"$results/$name.json" &&
        "$quench" eval "$work/$name" --reference "$work/sample" $few --device "$2" --quiet --json \
            >"$results/$name-eval.json" &&
        value kl_mean "$results/$name-eval.json"
}

like_the_cpu() {
    found=$(divergence "$1" "$2") && echo "KL $found, and on the CPU $3" &&
        holds "$found > $3 / 1.2 && $found < $3 * 1.2"
}

# ---- Random models of real shapes ----

# make_model NAME TYPE CLASS SHAPE LAYERS
make_model() {
    mkdir "$work/$1.config"
    echo "{\"model_type\": \"$2\", \"architectures\": [\"$3\"], $4, \"num_hidden_layers\": $5,
        \"vocab_size\": $vocabulary, \"max_position_embeddings\": 8192, \"rope_theta\": 500000.0,
        \"tie_word_embeddings\": false, \"torch_dtype\": \"bfloat16\"}" >"$work/$1.config/config.json"
    "$quench" sample-model "$work/$1" --like "$work/$1.config" >&2
}

make_llama() {
    check "write-llama$1" make_model "llama$1" llama LlamaForCausalLM "$llama" "$1"
}

write_rows() {
    awk -v samples=$samples -v tokens=$length -v vocabulary=$vocabulary 'BEGIN {
        for (row = 0; row < samples; row++) {
            printf "{\"input_ids\": [%d", rand() * vocabulary
            for (i = 1; i < tokens; i++)
                printf ", %d", rand() * vocabulary
            print "]}"
        }
    }' >"$work/rows.jsonl"
}

# on_card COMMAND MODEL METHOD [OPTION...]: becomes quench, so call it in a subshell.
on_card() {
    verb=$1 model=$work/$2 method=$3
    shift 3
    exec "$quench" "$verb" "$model" -o "$work/out" --method "$method" --device cuda:0 --no-reuse \
        --calib "$work/rows.jsonl" --samples $samples --seq-len $length --quiet --json "$@"
}

# Keeps only the output's digest.
digest() {
    (cd "$work/out" && md5sum ./*.safetensors) >"$results/$1.md5" && rm -r "$work/out"
}

# convert NAME MODEL METHOD [OPTION...]: its time is left in $seconds.
convert() {
    name=$1 seconds=''
    shift
    rm -rf "$work/out" "$work/out.partial"
    began=$(date +%s.%N)
    (on_card run "$@") >"$results/$name.json" || return
    seconds=$(since "$began")
    digest "$name" || return
    printf '%s s; predicted %.1f s\n' "$seconds" "$(value predicted_seconds "$results/$name.json")"
}

same_bytes() {
    cmp "$results/$1.md5" "$results/$2.md5" >&2
}

# convert_again FIRST NAME ...: requires the bytes of the run FIRST.
convert_again() {
    first=$1
    shift
    convert "$@" && same_bytes "$first" "$1"
}

report_aim() {
    [ -n "$seconds" ] || return
    outcome=missed
    holds "$seconds <= $2" && outcome=met
    [ -z "$quick" ] || outcome="not tried, since this is a rehearsal"
    say "aim: Llama-3.1-8B with $1 in $2 s on one H100. On $(value name "$results/doctor.json"): $outcome"
}

watch_memory() {
    card=${CUDA_VISIBLE_DEVICES:-0}
    query="--id=${card%%,*} --query-gpu=memory.used --format=csv,noheader,nounits"
    # shellcheck disable=SC2086
    idle=$(nvidia-smi $query) || return
    # shellcheck disable=SC2086
    nvidia-smi $query -lms 100 >"$results/memory.csv" &
    watcher=$!
}

vram_as_planned() {
    [ -n "$watcher" ] && kill "$watcher" && watcher='' || return
    (on_card plan "$@") >"$results/plan.json" || return
    taken=$(($(sort -n "$results/memory.csv" | tail -n 1) - idle))
    planned=$(($(value vram_peak_bytes "$results/plan.json") >> 20))
    echo "$taken MiB; planned $planned MiB"
    [ "$taken" -gt 0 ] && [ "$taken" -le "$planned" ]
}

ram_as_planned() {
    taken=$(value ram_peak_bytes "$results/$1.json")
    planned=$(value predicted_ram_bytes "$results/$1.json")
    [ -n "$taken" ] && echo "$((taken >> 20)) MiB; planned $((planned >> 20)) MiB" &&
        [ "$taken" -le "$planned" ]
}

# kill_and_resume FIRST MODEL METHOD: the kill comes once two layers are done.
kill_and_resume() (
    export QUENCH_DB="$work/killed.db"
    rm -rf "$work/out" "$work/out.partial"
    (export QUENCH_COMMIT_SECONDS=0 && on_card run "$2" "$3") >"$work/killed.json" &
    victim=$! layers=0
    while [ "${layers:-0}" -lt 2 ] && [ ! -s "$work/killed.json" ] && kill -0 $victim; do
        sleep 0.1
        "$quench" runs --json >"$work/runs.json"
        layers=$(value layers_done "$work/runs.json")
    done
    kill -KILL $victim
    wait $victim
    [ $? = 137 ] || { echo "the run ended before it could be killed" && exit 1; }
    echo "killed after $layers layers"
    "$quench" resume --quiet --json >"$results/resumed.json" && digest resumed &&
        same_bytes "$1" resumed
)

peer() {
    began=$(date +%s.%N)
    "$python" "$here/llm_compressor.py" "$work/llama2" "$work/rows.jsonl" "$work/peer" 4 128 >&2 &&
        echo "$(since "$began") s, with its imports and saving"
}

# ---- The steps ----

two_layers() {
    make_llama 2
    for each in "$@"; do
        check "llama2-$each" convert "llama2-$each" llama2 "$each" --profile
    done
}

step_first() {
    examine "$depth"
    check benchmark benchmark
    "$quench" sample-model "$work/sample" >/dev/null
    [ "$cards" = cuda:0 ] || cards="cuda:0 $cards"
    for each in $methods; do
        check "$each-cpu" divergence "$each" cpu || continue
        wanted=$(cat "$work/finding")
        for device in $cards; do
            check "$each-$(echo "$device" | tr -d :,)" like_the_cpu "$each" "$device" "$wanted"
        done
    done
    two_layers gptq best
    if command -v compute-sanitizer >/dev/null; then
        check compute-sanitizer sanitize
    else
        skip compute-sanitizer "it is not on the PATH"
    fi
}

# Sums between the cards, and the same on the host.
team() {
    make_llama 2
    check team convert team llama2 gptq --device "$cards" --profile
    export QUENCH_NO_PEER_COPIES=1
    check team-on-host convert_again team team-on-host llama2 gptq --device "$cards" --profile
    unset QUENCH_NO_PEER_COPIES
}

step_full() {
    examine
    whole=llama$all_layers
    make_llama $all_layers
    command -v nvidia-smi >/dev/null && watch_memory
    check gptq convert gptq "$whole" gptq --profile
    if command -v nvidia-smi >/dev/null; then
        check vram vram_as_planned "$whole" gptq
    else
        skip vram "nvidia-smi is not on the PATH"
    fi
    check ram ram_as_planned gptq
    check gptq-same-bytes convert_again gptq gptq-again "$whole" gptq
    report_aim gptq $aim_gptq
    check best convert best "$whole" best
    report_aim best $aim_best
    check "gptq-in-$tight" convert_again gptq gptq-tight "$whole" gptq --max-vram $tight
    check kill-and-resume kill_and_resume gptq "$whole" gptq
    rm -rf "${work:?}/$whole"
    check write-qwen2 make_model qwen2 qwen3_moe Qwen3MoeForCausalLM "$qwen" 2
    for each in gptq best; do
        check "qwen2-$each" convert "qwen2-$each" qwen2 "$each" --profile
    done
    check "qwen2-in-$tight_experts" convert_again qwen2-gptq qwen2-tight qwen2 gptq \
        --max-vram $tight_experts
    [ "$cards" = cuda:0 ] || team
}

step_again() {
    if command -v nvcc >/dev/null; then
        "$quench" doctor --json >"$results/doctor.json"
        check build-kernels build_kernels
    else
        skip build-kernels "nvcc is not on the PATH"
    fi
    examine "$depth"
    two_layers gptq
    python=${PYTHON:-python3}
    if [ -d "$here/wheels" ]; then
        check wheels "$python" -m pip install --quiet --no-index --no-deps --target "$work/python" \
            "$here"/wheels/*.whl
        export PYTHONPATH="$work/python"
    fi
    if "$python" -c 'import importlib.util as u; exit(not u.find_spec("llmcompressor"))'; then
        check llm-compressor peer
    else
        skip llm-compressor "$python lacks it"
    fi
}

check versions versions
write_rows
"step_$step"
[ $failures = 0 ] && ending=PASSED || ending="FAILED in $failures checks"
say "$ending. The reports are in $results.tar.gz"
tar -C "$(dirname "$results")" -czf "$results.tar.gz" "$(basename "$results")" && [ $failures = 0 ]
