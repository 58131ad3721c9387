stand_in_for_scancel() {
    local words=("$@") ids=() signal= to_script= to_steps=1 file
    while (($#)); do
        case $1 in
        -s | --signal) signal=$2; shift ;;
        -s*) signal=${1#-s} ;;
        --signal=*) signal=${1#*=} ;;
        -b | --batch) to_script=1 to_steps= ;;
        -f | --full) to_script=1 ;;
        -Q | --quiet | -v | --verbose) ;;
        *) ids+=("$1") ;;
        esac
        shift
    done
    if ((${#ids[@]} != 1)) || ! is_own_id "${ids[0]}"; then
        ! has_unknown_id "${words[*]}" ||
            refuse "Slurm does not know this number. Use \`jobyard cancel\`."
        real "${words[@]}"
    fi
    if [[ -z $signal ]]; then
        ! is_native || real "$JOBYARD_SLURM_ID"
        refuse "the script has cancelled itself."
    fi
    # To Slurm, the batch script is the worker, so it is never asked to signal that.
    [[ -z $to_script ]] || kill -s "$signal" "$(<"$tmp/script")" || exit
    [[ -n $to_steps ]] || exit 0
    ! is_native || real --signal="$signal" "$JOBYARD_SLURM_ID"
    trap '' "$signal" # a task may have called us
    for file in "$tmp"/task.*; do kill -s "$signal" -- "-${file##*.}" 2>/dev/null; done
    exit 0
}
