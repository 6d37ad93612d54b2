# Bash completion for quench. Commands, options and choices are read from the program's --help.

# The options of a command, one to a line, each with its whole description.
_quench_options() {
    "$1" ${2:+"$2"} --help 2>/dev/null | awk '
        /^  -/ { if (line) print line; line = $0; sub(/^  (-., )?/, "", line); next }
        /^    / && line { line = line $0; next }
        { if (line) print line; line = "" }
        END { if (line) print line }'
}

_quench_runs() {
    local database=() i
    for ((i = 1; i < COMP_CWORD - 1; i++)); do
        [[ ${COMP_WORDS[i]} == --db ]] && database=(--db "${COMP_WORDS[i + 1]}")
    done
    "$1" runs "${database[@]}" 2>/dev/null | awk '$1 ~ /^[0-9]+$/ { print $1 }'
}

_quench() {
    local program=$1 word=$2 previous=$3 commands command='' option words=''
    commands=$("$program" --help 2>/dev/null | awk '/^Commands/, /^$/ { if (/^  [a-z]/) print $1 }')
    if ((COMP_CWORD > 1)) && grep -qxF -e "${COMP_WORDS[1]}" <<<"$commands"; then
        command=${COMP_WORDS[1]}
    fi
    [[ $previous == -o ]] && previous=--output
    option=$(_quench_options "$program" "$command" | awk -v name="$previous" '$1 == name')

    if [[ $option =~ ^--[^\ ]+\ [A-Z] ]]; then
        [[ $option =~ \[(.*)\]$ ]] && words=${BASH_REMATCH[1]//,/}
    elif [[ $word == -* ]]; then
        words=$(_quench_options "$program" "$command" | awk '{ print $1 }')
    elif ((COMP_CWORD == 1)); then
        words=$commands
    else
        case $command in
        resume | pause | cancel | show | label | delete | compare | eval | card | recipe)
            words=$(_quench_runs "$program")
            ;;
        esac
    fi
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word")
}

complete -o default -F _quench quench
