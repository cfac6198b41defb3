# Sourced by the other scripts. `environment NAME REQUIREMENT...` makes .venvs/NAME, installs the
# project and the requirements there, and does nothing if that has been done.

# The two supported version sets.
OLDEST=("torch==2.11.*" "transformers==5.17.*")
NEWEST=("torch==2.14.*" "transformers==5.27.*")
# The set before the newer one, which only `scripts/test --previous` runs.
PREVIOUS=("torch==2.14.*" "transformers==5.25.*")
# What pip installs without vLLM, which pins an older torch. Only `scripts/test --latest` runs it.
LATEST=("torch==2.16.*" "transformers==5.27.*")

cd "$(dirname "${BASH_SOURCE[0]}")/.."
unset PYTHONDONTWRITEBYTECODE # Without bytecode, every start of torch and vLLM takes twice as long.
export UV_NATIVE_TLS=1        # Trust the certificates that the system trusts.

environment() {
  local folder=.venvs/$1 wanted
  shift
  wanted="$* $(cksum <pyproject.toml) $PWD"
  [ "$(cat "$folder/installed" 2>/dev/null)" = "$wanted" ] && return
  echo "Setting up $folder: $*" >&2
  if [ ! -x .venvs/uv/bin/uv ]; then
    "${PYTHON:-python3}" -m venv .venvs/uv
    .venvs/uv/bin/pip install --quiet uv
  fi
  [ -x "$folder/bin/python" ] || .venvs/uv/bin/uv venv --quiet --python .venvs/uv/bin/python "$folder"
  .venvs/uv/bin/uv pip install --quiet --python "$folder/bin/python" --editable "$@"
  echo "$wanted" >"$folder/installed"
}
