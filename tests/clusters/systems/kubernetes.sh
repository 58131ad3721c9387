source "$here/systems/s3.sh"
testbeds=(s3 kubernetes)
packages+=(kubernetes)
workers=5
export TESTBED_S3_VERSION=4.09 # 4.18 can spin on a core while idle, and no claims race here

after_up() {
    "$TESTBED_KUBECTL" config view --flatten --raw >"$scratch/kubeconfig"
    chown "$user" "$scratch/kubeconfig"
    export KUBECONFIG=$scratch/kubeconfig
    export AWS_ENDPOINT_URL_IN_PODS=http://$TESTBED_K8S_HOST_IP:$TESTBED_S3_PORT
}
