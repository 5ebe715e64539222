//! The host's end of the template: starts it, asks it for cells, and replaces it if it dies.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};
use parking_lot::Mutex;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::process::{Child, Command};
use tokio::sync::{SetOnce, mpsc};

use crate::confine::{pages, raw};
use crate::limits::format_size;
use crate::protocol::{Exit, OWN_PROGRAM, TEMPLATE_FLAG, VERSION};
use crate::transport::control::{self, CellId, Order, Report};
use crate::transport::stream::Transport;

/// Below this limit on virtual memory, a template that ends is taken to have reached it.
const MIN_ADDRESS_SPACE: u64 = 1 << 40;

/// An order and its descriptors.
type Envelope = (Order, Vec<OwnedFd>);

/// Sends orders to the template. An order goes at once, unless the socket is full.
struct OrderSender {
    socket: Weak<AsyncFd<OwnedFd>>,
    queue: mpsc::UnboundedSender<Envelope>,
    /// How many are in the queue, which no later order may overtake.
    queued: Arc<Mutex<usize>>,
}

impl OrderSender {
    fn send(&self, order: Order, descriptors: Vec<OwnedFd>) {
        let mut queued = self.queued.lock();
        let socket = self.socket.upgrade().filter(|_| *queued == 0);
        if socket.is_none_or(|socket| control::send(socket.as_fd(), &order, &descriptors).is_err()) {
            *queued += 1;
            let _ = self.queue.send((order, descriptors));
        }
    }
}

/// What the template has reported of one cell.
#[derive(Default)]
struct Status {
    pid: OnceLock<i32>,
    exit: SetOnce<Exit>,
}

/// A cell's process. Dropping it ends the process.
pub(crate) struct Process {
    pub transport: Transport,
    /// Its stderr, and its stdout unless it has `stdio`.
    pub output: OwnedFd,
    pub stdio: Option<StdioPipes>,
    pub handle: ProcessHandle,
}

/// The host's ends of the pipes on a cell's descriptors 0 and 1.
pub(crate) struct StdioPipes {
    pub stdin: OwnedFd,
    pub stdout: OwnedFd,
}

pub(crate) struct ProcessHandle {
    id: CellId,
    status: Arc<Status>,
    orders: Weak<OrderSender>,
}

impl ProcessHandle {
    pub fn get_pid(&self) -> Option<i32> {
        self.status.pid.get().copied().filter(|_| !self.has_exited())
    }

    pub fn has_exited(&self) -> bool {
        self.status.exit.initialized()
    }

    pub async fn wait(&self) -> &Exit {
        self.status.exit.wait().await
    }

    pub fn kill(&self) {
        if let Some(orders) = self.orders.upgrade().filter(|_| !self.has_exited()) {
            orders.send(Order::Kill { id: self.id }, Vec::new());
        }
    }
}

impl Drop for ProcessHandle {
    fn drop(&mut self) {
        self.kill();
    }
}

/// The cells of one template, or `None` once it has ended.
type LiveCells = Arc<Mutex<Option<HashMap<CellId, Arc<Status>>>>>;

/// One template process, and the cells that it is responsible for.
struct Generation {
    orders: Arc<OrderSender>,
    cells: LiveCells,
    pid: Option<u32>,
    forks: u64,
}

/// Dropping this closes the template's socket, at which it ends every cell and exits.
pub(crate) struct Template {
    program: PathBuf,
    current: Mutex<Generation>,
    last_id: AtomicU64,
}

/// A template that was started before there was a host to own it.
static EARLY: Mutex<Option<Generation>> = Mutex::new(None);

/// Starts the template of the next host, which must be on the current runtime and use this program.
#[cfg(feature = "cli")]
pub(crate) fn start_template_early() {
    *EARLY.lock() = crate::protocol::is_initialized().then(|| Generation::start(OWN_PROGRAM.as_ref()).ok()).flatten();
}

/// Ends that template, if no host has taken it.
#[cfg(feature = "cli")]
pub(crate) fn discard_early_template() {
    EARLY.lock().take();
}

impl Template {
    /// Starts the template, and does not wait for it.
    pub fn start(program: PathBuf) -> io::Result<Self> {
        let current = EARLY.lock().take().map_or_else(|| Generation::start(&program), Ok)?;
        if program.as_os_str() == OWN_PROGRAM {
            let _ = std::thread::Builder::new().spawn(pages::cache_program_in_huge_pages);
        }
        Ok(Self { current: Mutex::new(current), program, last_id: AtomicU64::new(0) })
    }

    pub fn get_pid(&self) -> Option<u32> {
        self.current.lock().pid
    }

    pub fn preload(&self, module: String) {
        self.current.lock().orders.send(Order::Preload { module }, Vec::new());
    }

    /// Asks for a cell. Its channel can be written to at once.
    pub fn fork(&self, threaded: bool, confined: bool, has_stdio: bool) -> io::Result<Process> {
        let (stdio, their_stdio) = match has_stdio {
            true => {
                let ((their_stdin, stdin), (stdout, their_stdout)) =
                    (nix::unistd::pipe2(OFlag::O_CLOEXEC)?, nix::unistd::pipe2(OFlag::O_CLOEXEC)?);
                (Some(StdioPipes { stdin, stdout }), vec![their_stdin, their_stdout])
            }
            false => (None, Vec::new()),
        };
        let (transport, their_channel) = Transport::pair_with(their_stdio)?;
        let (output, their_output) = nix::unistd::pipe2(OFlag::O_CLOEXEC)?;
        fcntl(&output, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        let id = self.last_id.fetch_add(1, Ordering::Relaxed);
        let status = Arc::<Status>::default();

        let mut current = self.current.lock();
        while current.cells.lock().as_mut().map(|cells| cells.insert(id, Arc::clone(&status))).is_none() {
            *current = Generation::start(&self.program)?;
        }
        current.forks += 1;
        // A host that wants only one cell should not wait for this.
        if current.forks == 2 {
            current.orders.send(Order::WarmUp { confined }, Vec::new());
        }
        current.orders.send(Order::Fork { id, threaded }, vec![their_channel.into(), their_output]);
        Ok(Process {
            transport,
            output,
            stdio,
            handle: ProcessHandle { id, status, orders: Arc::downgrade(&current.orders) },
        })
    }
}

impl Generation {
    fn start(program: &Path) -> io::Result<Self> {
        let (ours, theirs) = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
        fcntl(&ours, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        let child = Command::new(program)
            .arg0("plugcell")
            .args([TEMPLATE_FLAG, VERSION])
            .env_clear()
            .stdin(theirs)
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()?;
        let (socket, (queue, backlog), queued) =
            (Arc::new(raw::register_owned_descriptor(ours)?), mpsc::unbounded_channel(), Arc::default());
        let orders = Arc::new(OrderSender { socket: Arc::downgrade(&socket), queue, queued: Arc::clone(&queued) });
        let generation = Self { orders, cells: Arc::new(Mutex::new(Some(HashMap::new()))), pid: child.id(), forks: 0 };
        tokio::spawn(monitor_template(child, socket, (backlog, queued), Arc::clone(&generation.cells)));
        Ok(generation)
    }
}

async fn monitor_template(
    child: Child,
    socket: Arc<AsyncFd<OwnedFd>>,
    (mut queue, queued): (mpsc::UnboundedReceiver<Envelope>, Arc<Mutex<usize>>),
    cells: LiveCells,
) {
    let send_orders = async {
        while let Some((order, descriptors)) = queue.recv().await {
            let send = |socket: &OwnedFd| control::send(socket.as_fd(), &order, &descriptors);
            if socket.async_io(Interest::WRITABLE, send).await.is_err() {
                break;
            }
            *queued.lock() -= 1;
        }
    };
    let read_reports = async {
        while let Ok((report, _)) = socket.async_io(Interest::READABLE, |socket| control::receive(socket.as_fd())).await
        {
            let mut cells = cells.lock();
            let Some(cells) = cells.as_mut() else { break };
            match report {
                Report::Started { id, pid } => drop(cells.get(&id).map(|status| status.pid.set(pid))),
                Report::Ended { id, exit } => drop(cells.remove(&id).map(|status| status.exit.set(exit))),
            }
        }
    };
    tokio::select! {
        () = send_orders => {}
        () = read_reports => {}
    }
    drop(socket);

    // Its cells end with it, and each ends its own subprocesses.
    let orphans = cells.lock().take().unwrap_or_default();
    let cause = match child.wait_with_output().await {
        Ok(end) => format!("{} {}", end.status, String::from_utf8_lossy(&end.stderr)),
        Err(error) => error.to_string(),
    };
    // V8 reports a failure to reserve its address space with only a stack trace.
    let cause = match getrlimit(Resource::RLIMIT_AS) {
        Ok((limit, _)) if limit < MIN_ADDRESS_SPACE => format!(
            "V8 needs more address space than the {} that RLIMIT_AS allows; raise it with `ulimit -v unlimited`",
            format_size(limit as usize)
        ),
        _ => format!("the template process ended ({})", cause.trim()),
    };
    for status in orphans.values() {
        let _ = status.exit.set(Exit::Lost(cause.clone()));
    }
}
