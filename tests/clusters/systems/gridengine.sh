user=tbuser
workers=6
packages=(drmaa)
export SGE_TESTBED_SLOTS=32
