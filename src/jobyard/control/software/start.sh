# start.sh VARIABLES_SCRIPT shell SCRIPT
# start.sh VARIABLES_SCRIPT call PLACE OUR_PYTHON pythonX.Y PROGRAM ARGUMENT...
. "${0%/*}/common.sh"

. "$1"
shift
case $1:$jobyard_shell in
shell:*/bash) exec "$jobyard_shell" --norc -euo pipefail "$2" ;;
shell:*) exec "$jobyard_shell" -eu "$2" ;;
esac

# A function is sent as bytecode, which only the same version of Python can run.
jobyard_place=$2 jobyard_ours=$3 jobyard_name=$4 jobyard_program=$5
shift 5
jobyard_found=$(command -v "$jobyard_name")
case $jobyard_place in
conda)
    [ "$jobyard_found" = "$CONDA_PREFIX/bin/$jobyard_name" ] || jobyard_found=
    [ -n "$jobyard_found" ] || [ ! -x "$CONDA_PREFIX/bin/python" ] ||
        echo "jobyard: the environment has no $jobyard_name, so this function cannot import its packages" >&2 ;;
modules) case :$JOBYARD_PATH_BEFORE: in *":${jobyard_found%/*}:"*) jobyard_found= ;; esac ;;
host) jobyard_found= ;;
esac
[ -z "$jobyard_found" ] || exec "$jobyard_found" -P -c "$jobyard_program" "$@" own
[ -x "$jobyard_ours" ] || jobyard_ours=$(command -v "$jobyard_name") ||
    fail "a function job needs $jobyard_name, as the workflow has; add it to the job's software"
exec "$jobyard_ours" -P -c "$jobyard_program" "$@"
