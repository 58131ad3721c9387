# enter.sh [WORD...]: open the shell of `jobyard shell`, at the end of a job's set-up.
# The words, if there are any, are the job's command as it is run from here.
here=${0%/*}
unset JOBYARD_SHELL

if [ $# != 0 ]; then
    {
        printf '#!/bin/sh\nexec'
        for word do printf " '%s'" "$(printf %s "$word" | sed "s/'/'\\\\''/g")"; done
    } >"$here/bin/run-job"
fi
export PATH="$here/bin:$PATH"

[ ! -e "$here/instead" ] || . "$here/instead"
command -v bash >/dev/null || exec sh
# Not the user's own start-up file, which may switch to other software.
cat >"$here/bashrc" <<'END'
PS1='($JOBYARD_JOB) \W\$ ' HISTFILE=/dev/null
history -s -- "$(<"${BASH_SOURCE%/*}/shown")"
END
exec bash --rcfile "$here/bashrc"
