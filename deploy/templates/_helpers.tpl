{{- define "moorlb.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* One of the plain manifests beside Chart.yaml, moved to the release's namespace. Takes (list ROOT FILE). */}}
{{- define "moorlb.file" -}}
{{- $root := first . }}
{{- $name := $root.Release.Namespace }}
{{- $text := regexReplaceAll "(namespace|value): moorlb-system" ($root.Files.Get (last .)) (printf "${1}: %q" $name) }}
{{- $text | replace ":moorlb-system:" (printf ":%s:" $name) }}
{{- end }}

{{/* controller.yaml or agent.yaml, changed as the values say. Takes (list ROOT COMPONENT). */}}
{{- define "moorlb.workload" -}}
{{- $root := first . }}
{{- $component := last . }}
{{- $values := get $root.Values $component }}
{{- $workload := include "moorlb.file" (list $root (printf "%s.yaml" $component)) | fromYaml }}
{{- $template := $workload.spec.template }}
{{- $container := first $template.spec.containers }}

{{- $_ := set $container "image" (include "moorlb.image" $root) }}
{{- $_ = set $container "imagePullPolicy" $root.Values.image.pullPolicy }}
{{- $flags := list $component (printf "--metrics-address=:%d" (int $values.port)) }}
{{- with $root.Values.metricsAllow }}{{ $flags = append $flags (printf "--metrics-allow=%s" (join "," .)) }}{{ end }}
{{- if eq (toString $values.pathProbes) "false" }}{{ $flags = append $flags "--path-probes=false" }}{{ end }}
{{- if not (kindIs "invalid" $values.tunnelPort) }}{{ $flags = append $flags (printf "--tunnel-port=%d" (int $values.tunnelPort)) }}{{ end }}
{{- if eq (toString $values.firewallRule) "false" }}{{ $flags = append $flags "--firewall-rule=false" }}{{ end }}
{{- with $values.mark }}{{ $flags = append $flags (printf "--mark=%s" .) }}{{ end }}
{{- with $values.linkMarkBits }}{{ $flags = append $flags (printf "--link-mark-bits=%s" .) }}{{ end }}
{{- $_ = set $container "args" (concat $flags $values.extraArgs) }}
{{- $_ = set (first $container.ports) "containerPort" $values.port }}
{{- $logs := dict "MOORLB_LOG_LEVEL" $root.Values.logLevel "MOORLB_LOG_FORMAT" $root.Values.logFormat }}
{{- range $container.env }}
{{- if hasKey $logs .name }}{{ $_ = set . "value" (get $logs .name) }}{{ end }}
{{- end }}
{{- with $values.resources }}{{ $_ = set $container "resources" . }}{{ end }}

{{- range $key := list "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
{{- with get $values $key }}{{ $_ = set $template.spec $key . }}{{ end }}
{{- end }}
{{- range $root.Values.image.pullSecrets }}
{{- $_ = set $template.spec "imagePullSecrets" (append ($template.spec.imagePullSecrets | default list) (dict "name" .)) }}
{{- end }}
{{- with $values.podAnnotations }}{{ $_ = set $template.metadata "annotations" . }}{{ end }}
{{- with $values.podLabels }}{{ $_ = merge $template.metadata.labels . }}{{ end }}

{{- if eq $component "controller" }}
{{- $_ = set $workload.spec "replicas" $values.replicas }}
{{- else }}
{{- $security := $container.securityContext }}
{{- if not $values.steering }}
{{- $_ = set $security.capabilities "add" (without $security.capabilities.add "SYS_ADMIN") }}
{{- else if $values.sysResource }}
{{- $_ = set $security.capabilities "add" (append $security.capabilities.add "SYS_RESOURCE") }}
{{- end }}
{{- /* `helm upgrade --reuse-values` can leave this key out. */}}
{{- if $values.seLinuxType }}
{{- $_ = set $security.seLinuxOptions "type" $values.seLinuxType }}
{{- else if hasKey $values "seLinuxType" }}
{{- $_ = unset $security "seLinuxOptions" }}
{{- end }}
{{- end }}
{{- toYaml $workload }}
{{- end }}

{{/* The name and annotations of an object that exists only while `helm uninstall` runs. */}}
{{- define "moorlb.uninstallHook" -}}
name: moorlb-uninstall
annotations:
  helm.sh/hook: pre-delete
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
