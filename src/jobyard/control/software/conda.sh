# conda.sh NAME_OR_FILE COPY_OF_FILE KEY NEXT...
. "${0%/*}/common.sh"

jobyard_name=$1 jobyard_copy=$2 jobyard_key=$3
shift 3

tools() {
    if [ -n "${JOBYARD_CONDA:-}" ]; then set -- "$JOBYARD_CONDA"
    else set -- micromamba mamba conda "${MAMBA_EXE:-}" "${CONDA_EXE:-}"; fi
    for tool do [ -z "$tool" ] || command -v "$tool"; done | grep . ||
        fail "$(uname -n) has no ${JOBYARD_CONDA:-micromamba, mamba or conda}; put one on PATH, or set JOBYARD_CONDA"
}

create() {
    tool=$(tools) || exit
    tool=$(printf '%s\n' "$tool" | head -n 1)
    file=$jobyard_copy
    ! cmp -s "$jobyard_name" "$file" || file=$jobyard_name # it may name the files beside it
    echo "jobyard: building $jobyard_name with $tool"
    case ${tool##*/}:$file in
    micromamba*) "$tool" create --yes --prefix "$1" --file "$file" ;;
    *.yaml | *.yml) CONDA_ALWAYS_YES=true "$tool" env create --prefix "$1" --file "$file" ;;
    *) "$tool" create --yes --prefix "$1" --file "$file" ;;
    esac || fail "the conda environment $jobyard_name could not be built"
    mkdir -p "$1" # conda makes none if there is nothing to install
}

# Each tool has its own named environments, and mamba 1 activates as conda does.
activation() {
    all=$(tools) || exit
    printf '%s\n' "$all" | while read -r tool; do
        "$tool" shell activate --shell "${jobyard_shell##*/}" "$1" 2>/dev/null ||
            "$tool" shell.posix activate "$1" 2>/dev/null || continue
        break
    done | grep . || fail "there is no conda environment '$1'; create it, or give a .yaml file"
}

jobyard_activate() {
    if [ -n "$jobyard_copy" ] && [ ! -s "$1/conda-meta/state" ] && [ ! -d "$1/etc/conda/env_vars.d" ]
    then # conda takes most of a second to say this
        export CONDA_PREFIX="$1" CONDA_DEFAULT_ENV="$1" PATH="$1/bin:$PATH"
        for jobyard_file in "$1"/etc/conda/activate.d/*.sh; do
            [ ! -r "$jobyard_file" ] || . "$jobyard_file"
        done
    else
        jobyard_commands=$(activation "$1") || exit
        eval "$jobyard_commands"
        [ -d "${CONDA_PREFIX:-}/conda-meta" ] || fail "'$1' is not a conda environment"
    fi
}

if [ -n "$jobyard_copy" ]; then
    locate_cache
    once "conda-$jobyard_key" create
    jobyard_activate "$jobyard_built"
else
    jobyard_activate "$jobyard_name"
fi
exec "$jobyard_shell" "$@"
