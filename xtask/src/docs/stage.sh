# The start of each page's script. `stage.rs` limits its time, and so ends every wait here.
set -euo pipefail
trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT

export PYTHONDONTWRITEBYTECODE=1
# Or torchrun and Gloo would dial the address that this host's name has.
export PET_LOCAL_ADDR=127.0.0.1 GLOO_SOCKET_IFNAME=lo

# Stands in for Cargo, with the programs already built.
cargo() {
  case "$1 $2" in
    "build "*) ;;
    "xtask test") ;; # It is what runs this.
    "xtask sim") flockstep-sim "${@:3}" ;;
    "run "*)
      local program
      while (($#)) && [[ $1 != -- ]]; do
        if [[ $1 == -p || $1 == --bin ]]; then program=$2; fi
        shift
      done
      "$program" "${@:2}"
      ;;
    *) echo "nothing stands in for cargo $*" && return 1 ;;
  esac
}

# Waits until a command succeeds, for as long as the latest background job lives.
await() {
  until "$@" >/dev/null 2>&1; do
    kill -0 $!
    sleep 0.1
  done
}

# For `before=`.

corpus() {
  mkdir corpus tokens
  seq -f '{"text": "to be %g"}' 200 | tee corpus/train-0.jsonl >corpus/train-1.jsonl
  python -c 'import numpy; numpy.save("tokens/0.npy", numpy.arange(5000, dtype="u2"))'
}

proto() { cp "$CHECKOUT/crates/flockstep-coordinator/proto/coordinator.proto" .; }

# For `after=`.

training() { await grep -q step_committed runs/a/events.jsonl; }

finished() {
  wait $!
  grep -q run_finished runs/a/events.jsonl
}

listening() { await flockstep status 127.0.0.1:7070; }
listening_with_tls() { await flockstep status 127.0.0.1:7071 --credentials keys; }
listening_with_secret() { await flockstep status 127.0.0.1:7072 --secret-file keys/secret; }

# The scripts before and after the move from DDP have trained the same model as well as each other.
both_learned() {
  python - <<'END'
import safetensors.torch, torch
from torch import nn

model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 2))
points = torch.randn(1000, 2, generator=torch.Generator().manual_seed(1))
for weights in torch.load("ddp.pt")["model"], safetensors.torch.load_file("runs/a/model.safetensors"):
    model.load_state_dict(weights)
    right = (model(points).argmax(1) == (points.prod(1) > 0)).sum()
    assert right > 950, right
END
}
