# No data, so this server takes jobs, which share its base and its workers:
#   nibble server --config pool.yaml --output runs/pool
#   nibble submit --join runs/pool.access/admin.json --name first --data train.jsonl
model: Qwen/Qwen3-8B
listen: 0.0.0.0:7070

# Jobs that take turns. Further ones wait.
max-jobs: 8
max-upload: 16GiB
