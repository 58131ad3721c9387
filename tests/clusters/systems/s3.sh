user=storagetest
export TESTBED_S3_VERSION=4.18 # in 4.09, conditional writes that race can all succeed
packages=(s3fs "boto3<1.43.118" "aiobotocore<3.11") # as in the extra `boto3`
id $user &>/dev/null || useradd -m $user

# The server names its sockets in /tmp after its port, and /tmp is common to all namespaces.
before_up() {
    rm -rf "$TESTBED_DIR/s3/data"
    export TESTBED_S3_PORT=$((9000 + $(cksum <<<"$TESTBED_DIR" | cut -d' ' -f1) % 1000 * 4))
}

as_root() { testbed s3 "$@"; }
