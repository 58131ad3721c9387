# modules.sh 'MODULE...' NEXT...
. "${0%/*}/common.sh"

jobyard_modules=$1
shift
jobyard_load() { # in a function, so that the files that it reads cannot change our arguments
    for jobyard_file in "${MODULESHOME:-/usr/share/modules}/init/${jobyard_shell##*/}" \
        /etc/profile.d/*modules.sh /etc/profile.d/*lmod.sh; do
        command -v module >/dev/null || [ ! -r "$jobyard_file" ] || . "$jobyard_file"
    done
    command -v module >/dev/null ||
        fail "$(uname -n) has no module command; define it in the site's preamble"
    for jobyard_module in $jobyard_modules; do
        module load "$jobyard_module" || fail "the module $jobyard_module could not be loaded"
    done
}
export JOBYARD_PATH_BEFORE="$PATH" # to tell whether a module brought a Python
jobyard_load
exec "$jobyard_shell" "$@"
