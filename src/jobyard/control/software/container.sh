# container.sh IMAGE KEY GPUS [PATH_TO_BIND...] -- NEXT...
. "${0%/*}/common.sh"

image=$1 key=$2 gpus=$3
shift 3
enter='exec "$(command -v bash || command -v sh)" "$@"'

case $image in
*://*) kind=remote ;;
*-archive:*) kind=archive ;;
/* | ./* | ../* | *.sif | *.simg | *.img) kind=file ;;
localhost/*) kind=stored ;;
*) kind=remote image=docker://$image ;;
esac
case $kind:$image in
*:docker://* | archive:*) able="apptainer singularity podman docker" ;;
stored:*) able="podman docker" ;;
*) able="apptainer singularity" ;;
esac
for name in ${JOBYARD_CONTAINER_RUNTIME:-$able}; do
    runtime=$(command -v "$name") && break
done
[ -n "$runtime" ] || fail "$image needs one of ${JOBYARD_CONTAINER_RUNTIME:-$able}, and $(uname -n) has none"
name=${runtime##*/}
case " $able " in
*" $name "*) ;;
*) fail "$name cannot run $image; that needs one of $able" ;;
esac

fetch() {
    echo "jobyard: fetching $image with $name"
    mkdir "$1" && case $name:$kind in
    apptainer:* | singularity:*) "$runtime" build "$1/image.sif" "$image" ;;
    podman:archive) "$runtime" pull --quiet "$image" >"$1/id" ;;
    docker:archive) "$runtime" load --quiet --input "${image#*:}" | sed -n '$s/.*: //p' | grep . >"$1/id" ;;
    *) "$runtime" image inspect "${image#docker://}" >/dev/null 2>&1 || "$runtime" pull "${image#docker://}" ;;
    esac || fail "the image $image could not be fetched"
}

quoted() { printf %s "$1" | sed "s/'/'\\\\''/g; 1s/^/'/; \$s/\$/'/"; }

# The options gather as text for `eval`, because sh has only one list.
options= bound=
bind() {
    case $1 in /?*) [ -e "$1" ] || return 0 ;; *) return 0 ;; esac
    case $bound in *"<$1>"*) return ;; esac
    bound="$bound<$1>" field=$(printf %s "$1" | sed 's/"/""/g')
    options="$options --mount $(quoted "type=bind,\"source=$field\",\"destination=$field\"")"
}

locate_cache
if [ $kind != file ]; then
    once "$name-$key" fetch
    if [ -e "$jobyard_built/image.sif" ]; then image=$jobyard_built/image.sif
    elif [ -e "$jobyard_built/id" ]; then image=$(cat "$jobyard_built/id")
    else image=${image#docker://}; fi
fi
bind "$PWD"
bind "$JOBYARD_SOFTWARE_CACHE"
while [ "$1" != -- ]; do
    bind "$1"
    shift
done
shift
variables=$(env | sed -nE 's/^((JOBYARD|DW|SLURM|OAR)_[A-Za-z0-9_]+|[A-Z_]+_THREADS|CUDA_VISIBLE_DEVICES)=.*/\1/p')
for variable in $variables; do
    case $variable in JOBYARD_SCRATCH | JOBYARD_BUFFER_*) bind "$(readlink -f "$(printenv "$variable")")" ;; esac
done

case $name in
apptainer | singularity)
    [ "$gpus" = 0 ] || options="$options --nv"
    eval "set -- $options ${JOBYARD_CONTAINER_OPTIONS:-} \"\$image\" sh -c \"\$enter\" sh \"\$@\""
    exec "$runtime" exec --pwd "$PWD" "$@" ;;
podman) # its root is whoever calls it
    options="$options --user 0 --security-opt label=disable"
    [ "$gpus" = 0 ] || options="$options --device nvidia.com/gpu=all" ;;
docker)
    options="$options --user $(id -u):$(id -g) --init"
    [ "$gpus" = 0 ] || options="$options --gpus all" ;;
esac
for variable in $variables ${JOBYARD_INHERITED:-}; do # the second are a submit file's `getenv`
    [ "$variable" = JOBYARD_CONDA ] || options="$options --env $variable"
done
eval "set -- $options ${JOBYARD_CONTAINER_OPTIONS:-} \"\$image\" -c \"\$enter\" sh \"\$@\""

if [ -n "${JOBYARD_SHELL:-}" ]; then # a person's shell, which must leave the job's container alone
    [ ! -t 0 ] || set -- --tty "$@"
    exec "$runtime" run --rm --interactive --workdir "$PWD" --entrypoint sh "$@"
fi

# A container can outlive its client. The name is the job's, so the next attempt ends it.
container=jobyard-$(printf %s "$PWD" | cksum | tr ' ' -)-$(printf %s "$JOBYARD_JOB" | cksum | tr ' ' -)
remove() { "$runtime" rm --force "$container" >/dev/null 2>&1; }
remove
trap : USR1 USR2
trap '"$runtime" stop -t 3 "$container" >/dev/null 2>&1; remove' HUP INT TERM
"$runtime" run --rm --name "$container" --workdir "$PWD" --entrypoint sh "$@" &
client=$!
while wait "$client"; status=$?; kill -0 "$client" 2>/dev/null; do :; done
exit "$status"
