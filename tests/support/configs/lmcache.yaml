# RAM, two drives and a Mooncake pool
chunk_size: 128
local_cpu: true
max_local_cpu_size: 1.5
local_disk: "file:///mnt/a/kv/,file:/mnt/b/kv"
max_local_disk_size: 30
save_decode_cache: false
remote_url: "mooncakestore://127.0.0.1:41051/"
remote_serde: "naive"
extra_config:
  use_odirect: true
  local_hostname: "127.0.0.1"
  metadata_server: "127.0.0.1:41379"
  protocol: "tcp"
  global_segment_size: 2147483648
  transfer_timeout: 2
