# The built-in tests, in POSIX sh: sh checks.sh TEST [ARGUMENT...]
# One that fails gives its reason in its last line.
fail() { echo "$*"; exit 1; }
needs() { for tool; do command -v "$tool" >/dev/null || fail "there is no $tool"; done; }
needs_digest() { command -v shasum >/dev/null || needs sha256sum; needs cut; }
digest() { if command -v sha256sum >/dev/null; then sha256sum; else shasum -a 256; fi | cut -c 1-16; }

# DOUBLINGS: 16 bytes, that many times doubled, all in memory at once
pattern() {
    awk -v n="$1" 'BEGIN { s = "U*Z%f3<C0aZ~!9q\n"; while (n--) s = s s; printf "%s", s }'
}

case $1 in
cpu) # A million steps of the Park-Miller generator, and as many divisions.
    needs awk
    got=$(awk 'BEGIN {
        x = 1
        for (i = 1; i <= 1000000; i++) { x = x * 16807 % 2147483647; sum += i * i / 8 / i * 8 }
        printf "%.0f %.0f", x, sum
    }')
    [ "$got" = "1227283347 500000500000" ] || fail "a calculation gave the wrong result: $got" ;;
memory)
    needs awk
    needs_digest
    got=$(pattern 22 | digest)
    [ "$got" = ec5a5dc01a35621b ] || fail "64M did not come back from memory intact: $got" ;;
scratch)
    needs awk dd mktemp
    needs_digest
    folder=${TMPDIR:-/tmp}
    file=$(mktemp "$folder/jobyard-scratch.XXXXXX") || fail "it cannot make a file in $folder"
    trap 'rm -f "$file"' EXIT
    pattern 19 | dd of="$file" bs=65536 conv=fsync 2>/dev/null || fail "it cannot write 8M to $folder"
    [ "$(digest <"$file")" = e00530ade070d48c ] || fail "a file in $folder read back wrong" ;;
shared) # FILE TEXT
    [ "$(cat "$2")" = "$3" ] || fail "it shares no files with us: it cannot read $2"
    file=$(mktemp "$2.XXXXXX") && echo "$3" >"$file" && rm "$file" || fail "it cannot write beside $2" ;;
transfer) # FILE DIGEST COPY
    needs_digest
    [ "$(digest <"$2")" = "$3" ] || fail "its input arrived damaged"
    cp "$2" "$4" || fail "it cannot write its output" ;;
clock) # TOLERANCE. The file server stamps a new file by its own clock.
    needs date stat
    before=$(date +%s)
    if file=$(mktemp .clock.XXXXXX 2>/dev/null); then
        stamp=$(stat -c %Y "$file" 2>/dev/null || stat -f %m "$file")
        rm -f "$file"
        [ $((before - stamp)) -le "$2" ] || fail "its clock is $((before - stamp))s ahead of the file server's"
        lag=$((stamp - $(date +%s)))
        [ "$lag" -le "$2" ] || fail "its clock is ${lag}s behind the file server's"
    fi
    echo "clock $before" ;;
software) # PROGRAM...
    shift
    needs "$@" ;;
gpu)
    if command -v nvidia-smi >/dev/null; then
        listing=$(nvidia-smi -L) || fail "nvidia-smi failed: $listing"
        case $listing in *"GPU 0"*) echo "$listing" ;; *) fail "nvidia-smi lists no GPU" ;; esac
    elif command -v rocm-smi >/dev/null; then
        rocm-smi --showid || fail "rocm-smi failed"
    else
        fail "it advertises GPUs, but has neither nvidia-smi nor rocm-smi"
    fi ;;
esac
