#!/usr/bin/env bash
# Two servers behind nginx, all on this machine. The arguments go to `aioqnn serve`:
#
#     bash examples/fleet/start.sh model.onnx
#
# In a real fleet each device runs `aioqnn serve --host ADDRESS` with the same AIOQNN_SERVE_TOKEN,
# and nginx.conf lists them.
set -eu
read -r gateway first second <<<"${PORTS:-8000 8001 8002}"

folder=$(mktemp -d)
chmod 755 "$folder"  # started by root, nginx works as another user
sed "s/:8000;/:$gateway;/; s/:8001 /:$first /; t; s/:8002 /:$second /" \
    "$(dirname "$0")/nginx.conf" >"$folder/nginx.conf"

aioqnn serve "$@" --port "$first" &
servers=$!
aioqnn serve "$@" --port "$second" &
servers="$servers $!"
PATH="$PATH:/usr/sbin" nginx -p "$folder" -c nginx.conf -e stderr &
nginx=$!

# nginx first, so that it finishes its requests while the servers are still there.
stop() {
    kill -QUIT $nginx 2>/dev/null && wait $nginx || true
    kill $servers 2>/dev/null || true
    wait
    rm -r "$folder"
}
trap stop EXIT
trap 'exit 0' INT TERM
wait $nginx
