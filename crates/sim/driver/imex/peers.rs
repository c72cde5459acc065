//! The daemon's links. Each daemon dials each other one, and a link is that outgoing connection.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

const DIAL_LIMIT: Duration = Duration::from_secs(1);
const FIRST_PAUSE: Duration = Duration::from_secs(15);
const LONGEST_PAUSE: Duration = Duration::from_secs(125);
const GOODBYE: &str = "goodbye";

/// What two daemons must have in common.
#[derive(Clone)]
pub struct Greeting {
    pub version: String,
    /// A hash of the nodes file.
    pub map: u64,
    /// A hash of the certificate authority. It stands in for TLS, and nothing is encrypted.
    pub authority: u64,
}

pub struct Link {
    pub name: String,
    pub address: Option<IpAddr>,
    /// As `nvidia-imex-ctl -N` shows it.
    pub state: &'static str,
    /// Whether the peer may have this node's memory mapped.
    pub is_importer: bool,
    connection: Option<TcpStream>,
    next_dial: Instant,
    pause: Duration,
}

pub struct Peers {
    pub id: usize,
    port: u16,
    pub greeting: Mutex<Greeting>,
    links: Vec<Mutex<Link>>,
    accepted: Mutex<Vec<TcpStream>>,
}

pub fn resolve(name: &str) -> Option<IpAddr> {
    Some((name, 0).to_socket_addrs().ok()?.next()?.ip())
}

impl Peers {
    pub fn start(
        names: Vec<String>,
        id: usize,
        listener: TcpListener,
        greeting: Greeting,
    ) -> io::Result<Arc<Self>> {
        let link = |(index, name): (usize, String)| Link {
            address: resolve(&name),
            name,
            state: if index == id { "C" } else { "N" },
            is_importer: false,
            connection: None,
            next_dial: Instant::now(),
            pause: FIRST_PAUSE,
        };
        let links = names.into_iter().enumerate().map(link).map(Mutex::new).collect();
        let port = listener.local_addr()?.port();
        let peers = Arc::new(Self { id, port, greeting: greeting.into(), links, accepted: Mutex::default() });
        for index in (0..peers.links.len()).filter(|index| *index != id) {
            let peers = peers.clone();
            std::thread::spawn(move || peers.keep_dialling(index));
        }
        let own = peers.clone();
        std::thread::spawn(move || listener.incoming().flatten().for_each(|caller| drop(own.greet(caller))));
        Ok(peers)
    }

    pub fn links(&self) -> impl Iterator<Item = MutexGuard<'_, Link>> {
        self.links.iter().map(|link| link.lock().unwrap())
    }

    /// Resolves the names again, and dials each peer that is not connected at its present address.
    pub fn redial(&self) {
        for mut link in self.links() {
            let address = resolve(&link.name);
            if std::mem::replace(&mut link.address, address) != address {
                link.connection
                    .iter()
                    .for_each(|connection| drop(connection.shutdown(std::net::Shutdown::Both)));
            }
            (link.next_dial, link.pause) = (Instant::now(), FIRST_PAUSE);
        }
    }

    pub fn say_goodbye(&self) {
        self.accepted.lock().unwrap().iter().for_each(|mut caller| drop(writeln!(caller, "{GOODBYE}")));
    }

    fn hello(&self, to: usize) -> String {
        let Greeting { version, map, authority } = self.greeting.lock().unwrap().clone();
        format!("{authority} {version} {map}-{to}")
    }

    fn greet(&self, caller: TcpStream) -> io::Result<()> {
        let (mut theirs, ours) = (String::new(), self.hello(self.id));
        caller.set_read_timeout(Some(DIAL_LIMIT))?;
        BufReader::new(&caller).read_line(&mut theirs)?;
        let mut words = theirs.split_whitespace().zip(ours.split(' ')).zip(["I", "!V!", "!M!"]);
        let verdict = words.find(|((theirs, ours), _)| theirs != ours).map_or("C", |(_, mismatch)| mismatch);
        writeln!(&caller, "{verdict}")?;
        self.accepted.lock().unwrap().extend((verdict == "C").then_some(caller));
        Ok(())
    }

    fn keep_dialling(&self, index: usize) {
        let link = || self.links[index].lock().unwrap();
        loop {
            while Instant::now() < link().next_dial {
                std::thread::sleep(Duration::from_millis(200));
            }
            let address = {
                let mut link = link();
                (link.next_dial, link.pause) =
                    (Instant::now() + link.pause, LONGEST_PAUSE.min(2 * link.pause));
                link.address
            };
            let Some(Ok((verdict, mut connection))) = address.map(|address| self.dial(address, index)) else {
                continue;
            };
            link().state = verdict;
            if verdict == "C" {
                link().connection = connection.get_ref().try_clone().ok();
                link().is_importer = true;
                let mut last_word = String::new();
                let _ = connection.read_line(&mut last_word);
                let mut link = link();
                (link.state, link.connection, link.is_importer) = ("D", None, last_word.trim() != GOODBYE);
                if link.address == address {
                    (link.next_dial, link.pause) = (Instant::now() + FIRST_PAUSE, 2 * FIRST_PAUSE);
                }
            }
        }
    }

    fn dial(&self, address: IpAddr, index: usize) -> io::Result<(&'static str, BufReader<TcpStream>)> {
        let connection = TcpStream::connect_timeout(&SocketAddr::new(address, self.port), DIAL_LIMIT)?;
        writeln!(&connection, "{}", self.hello(index))?;
        connection.set_read_timeout(Some(5 * DIAL_LIMIT))?;
        let (mut verdict, mut connection) = (String::new(), BufReader::new(connection));
        connection.read_line(&mut verdict)?;
        connection.get_ref().set_read_timeout(None)?;
        Ok((
            ["C", "!V!", "!M!"].into_iter().find(|known| *known == verdict.trim()).unwrap_or("I"),
            connection,
        ))
    }
}
