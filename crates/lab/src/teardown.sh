#!/bin/sh
# Waits for standard input to close, then removes the lab whose directory is $1: its processes, namespaces, cgroups,
# mounts and files. The lab's owner holds the other end, so this runs however the owner ends.
trap '' INT HUP TERM
dir=${1:?the directory of a lab}
read -r _

for _ in 1 2 3 4 5; do
    found=
    for path in /run/netns/"${dir##*/}"-*; do
        [ -e "$path" ] || continue
        found=yes
        # A process may fork while it is being killed.
        for _ in $(seq 100); do
            pids=$(ip netns pids "${path##*/}")
            [ -n "$pids" ] || break
            echo "$pids" | xargs kill -KILL
            sleep 0.02
        done
        ip netns delete "${path##*/}"
    done
    [ -n "$found" ] || break
done

# Only a lab with kubelets has these. A cgroup is busy until its last process has been reaped.
for group in /sys/fs/cgroup/"${dir##*/}" /sys/fs/cgroup/*/"${dir##*/}"; do
    case $group in */lab????????) ;; *) continue ;; esac
    for _ in $(seq 100); do
        [ -d "$group" ] || break
        find "$group" -depth -type d -exec rmdir {} + || sleep 0.1
    done
done

findmnt -rn -o TARGET | grep "^$dir/" | sort -r | xargs -r umount --lazy
rm -rf --one-file-system "$dir"
