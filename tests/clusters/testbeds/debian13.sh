# Unpack Debian 13's packages into a folder, with their own libraries. The system's are not changed.

unpack_debian13() { # FOLDER PACKAGE...
    local root=$1 apt=$1.apt mirror file
    rm -rf "$apt" "$root"
    mkdir -p "$apt"/{lists/partial,archives/partial,none} "$root"
    mirror=$(apt-get indextargets --no-release-info --format '$(RELEASE) $(REPO_URI)' |
        awk -v suite="$(. /etc/os-release; echo "$VERSION_CODENAME")" '$1 == suite && !n++ {print $2}')
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >"$apt/sources.list"
    touch "$apt/status"
    cat >"$apt/conf" <<END
#clear APT::Update;
Dir::Etc { SourceList "$apt/sources.list"; SourceParts "$apt/none"; };
Dir::State { Lists "$apt/lists"; status "$apt/status"; };
Dir::Cache "$apt";
END
    apt-get -c "$apt/conf" -qq update
    apt-get -c "$apt/conf" -qq --download-only --no-install-recommends install "${@:2}" patchelf
    for file in "$apt"/archives/*.deb; do dpkg-deb -x "$file" "$root"; done
    rm -rf "$apt"
}

is_binary() { [[ -f $1 && $(head -c4 "$1") == $'\x7fELF' ]]; }

# Make a program use the unpacked loader and libraries, and those on LIBRARY_PATH first.
relink() { # FOLDER LIBRARY_PATH PROGRAM
    local libs=$1/usr/lib/$(uname -m)-linux-gnu loader
    loader=$(echo "$libs"/ld-linux*.so.?)
    "$loader" --library-path "$libs" "$1/usr/bin/patchelf" --set-interpreter "$loader" \
        --force-rpath --set-rpath "$2:$libs" "$3"
}
