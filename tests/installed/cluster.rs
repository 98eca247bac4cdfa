//! A Kubernetes cluster: a control plane on loopback, and the guest as its one node.

use std::process::Command;

use winseal_tests::{Ran, Scratch, Service, free_port};

use crate::guest::{ADDRESS, Guest, forward};
use crate::{eventually, kit, shell};

/// The API server reaches the kubelet by this name.
pub const NODE: &str = "localhost";
pub const SHELL_IMAGE: &str = "localhost/shell:1";
/// Where QEMU makes the API server appear in the guest.
const API_IN_GUEST: &str = "10.0.2.100:6443";

pub struct Cluster<'a> {
    scratch: &'a Scratch,
    pub node: Guest<'a>,
    _control_plane: Vec<Service>,
}

impl<'a> Cluster<'a> {
    pub fn start(scratch: &'a Scratch, forwards: &str) -> Self {
        let (api, kubelet) = (free_port(), free_port());
        let control_plane = start_control_plane(scratch, api);
        let to_api = forward(API_IN_GUEST, &api.to_string());
        let forwards = format!(",hostfwd=tcp:127.0.0.1:{kubelet}-:{kubelet}{to_api}{forwards}");
        let cluster =
            Self { scratch, node: Guest::boot(scratch, "node-kernel", &forwards), _control_plane: control_plane };
        cluster.join(kubelet);
        cluster
    }

    pub fn run(&self, script: &str) -> Ran {
        shell(self.scratch, script)
    }

    #[track_caller]
    pub fn wait(&self, what: &str, script: &str) -> String {
        eventually(what, || self.run(script))
    }

    pub fn apply(&self, object: &serde_json::Value) {
        self.scratch.write("object.json", object.to_string());
        self.wait(&format!("{} is created", object["metadata"]["name"]), "kubectl apply -f object.json");
    }

    fn join(&self, port: u16) {
        let kubelet = serde_json::json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration", "port": port,
            "cgroupDriver": "systemd", "resolvConf": "", "clusterDNS": [ADDRESS], "clusterDomain": "cluster.local",
            "authentication": {"x509": {"clientCAFile": "/root/api.crt"}, "webhook": {"enabled": false}},
            "authorization": {"mode": "AlwaysAllow"}, "runtimeRequestTimeout": "10m", "localStorageCapacityIsolation": false,
        });
        let network = serde_json::json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [{
            "type": "bridge", "isGateway": true,
            "ipam": {"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]},
        }]});
        let containerd = format!(
            "version = 2\n[plugins.'io.containerd.grpc.v1.cri']\nsandbox_image = '{SHELL_IMAGE}'\ncni.bin_dir = '/usr/lib/cni'
            containerd.runtimes.runc = {{runtime_type = 'io.containerd.runc.v2', options = {{SystemdCgroup = true}}}}"
        );
        let dns = ".:53 {\nerrors\nkubernetes cluster.local {\nkubeconfig /root/node.kubeconfig default\n}\n}";
        self.scratch.write("kubelet.json", kubelet.to_string());
        self.scratch.write("pods.conflist", network.to_string());
        self.scratch.write("containerd.toml", containerd);
        self.scratch.write("Corefile", dns);
        self.scratch.write("node.kubeconfig", kubeconfig(API_IN_GUEST, &self.scratch.read("token")));
        self.node.upload(&format!(
            "kubelet.json pods.conflist containerd.toml Corefile node.kubeconfig api.crt {} $DIST/*-image.tar",
            kit("shell-image.tar").display()
        ));
        self.node
            .run(&format!(
                "install -D pods.conflist /etc/cni/net.d/pods.conflist; cp containerd.toml /etc/containerd/config.toml
                systemctl start containerd
                systemd-run --unit kubelet kubelet --config /root/kubelet.json --kubeconfig /root/node.kubeconfig \
                    --hostname-override {NODE} --node-ip {ADDRESS}
                systemd-run --unit coredns coredns -conf /root/Corefile
                for image in *-image.tar; do ctr --namespace k8s.io images import $image; done"
            ))
            .success();
        self.wait("the node is ready", &format!("kubectl wait node/{NODE} --for condition=Ready"));
    }
}

impl Drop for Cluster<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.run("kubectl get pods,pvc -A -o wide; kubectl get events -A | tail -n 40").stdout);
        }
    }
}

fn start_control_plane(scratch: &Scratch, port: u16) -> Vec<Service> {
    let make_keys = "openssl req -x509 -newkey rsa:2048 -nodes -keyout api.key -out api.crt -subj /CN=api \
            -addext subjectAltName=IP:127.0.0.1,IP:10.0.2.100
        printf %s $(openssl rand -hex 16) > token; echo $(cat token),admin,admin,system:masters > tokens
        echo $(cat token)-2,second,second,system:masters >> tokens";
    shell(scratch, make_keys).success();
    scratch.write("kubeconfig", kubeconfig(&format!("127.0.0.1:{port}"), &scratch.read("token")));
    // As on GKE, the system's priorities need a quota.
    let critical =
        serde_json::json!({"scopeName": "PriorityClass", "operator": "In", "values": ["system-node-critical"]});
    let admission = serde_json::json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "AdmissionConfiguration",
        "plugins": [{"name": "ResourceQuota", "configuration": {
            "apiVersion": "apiserver.config.k8s.io/v1", "kind": "ResourceQuotaConfiguration",
            "limitedResources": [{"resource": "pods", "matchScopes": [critical]}],
    }}]});
    scratch.write("admission.json", admission.to_string());
    let policy = serde_json::json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy",
        "rules": [{"level": "Metadata", "resources": [{"group": "", "resources": ["pods/exec", "pods/log"]}]}]});
    scratch.write("audit-policy.json", policy.to_string());
    let start = |program: &str, options: &str| {
        let mut command = Command::new(kit(program));
        command.args(options.split_whitespace()).current_dir(scratch.root());
        Service::spawn(&mut command, scratch.path(&format!("{program}.err")))
    };
    let [etcd, peer] = [free_port(), free_port()].map(|port| format!("http://127.0.0.1:{port}"));
    let mut services = vec![
        start("etcd", &format!("--listen-client-urls {etcd} --advertise-client-urls {etcd} --listen-peer-urls {peer}")),
        start(
            "kube-apiserver",
            &format!(
                "--etcd-servers {etcd} --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --secure-port {port}
                --tls-cert-file api.crt --tls-private-key-file api.key --token-auth-file tokens --authorization-mode RBAC
                --service-account-issuer test --service-account-key-file api.key --service-account-signing-key-file api.key
                --kubelet-client-certificate api.crt --kubelet-client-key api.key --kubelet-preferred-address-types Hostname
                --service-cluster-ip-range 10.96.0.0/24 --endpoint-reconciler-type none --cert-dir .
                --admission-control-config-file admission.json
                --audit-policy-file audit-policy.json --audit-log-path kube-audit.log"
            ),
        ),
    ];
    eventually("the API server is ready", || shell(scratch, "kubectl get --raw /readyz"));
    let client = "--kubeconfig kubeconfig --secure-port 0 --leader-elect=false";
    services.push(start("kube-scheduler", client));
    // An emulated node can be slow to report.
    let patient = "--flex-volume-plugin-dir plugins --node-monitor-grace-period 10m --root-ca-file api.crt";
    services.push(start("kube-controller-manager", &format!("{client} {patient}")));
    services
}

fn kubeconfig(address: &str, token: &str) -> String {
    let config = serde_json::json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "default",
        "clusters": [{"name": "test", "cluster": {"server": format!("https://{address}"), "certificate-authority": "api.crt"}}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "default", "context": {"cluster": "test", "user": "admin"}}],
    });
    config.to_string()
}
