//! The daemon's command service, which `nvidia-imex-ctl` and the other daemons ask.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::peers::Peers;

pub static IS_READY: AtomicBool = AtomicBool::new(false);
pub static IS_HUNG: AtomicBool = AtomicBool::new(false);

#[derive(Clone)]
pub struct Commands {
    pub peers: Arc<Peers>,
    pub port: u16,
}

impl Commands {
    pub fn answer_each(self, callers: impl Iterator<Item = impl Read + Write + Send + 'static>) {
        for caller in callers {
            let own = self.clone();
            std::thread::spawn(move || own.answer(caller));
        }
    }

    fn answer(&self, caller: impl Read + Write) -> io::Result<()> {
        let (mut caller, mut question) = (BufReader::new(caller), String::new());
        caller.read_line(&mut question)?;
        while IS_HUNG.load(Ordering::SeqCst) {
            std::thread::park();
        }
        let answer = match question.trim() {
            "state" if IS_READY.load(Ordering::SeqCst) => "READY".into(),
            "state" => "WAITING_FOR_RECOVERY".into(),
            "row" => self.row(),
            _ => self.domain(),
        };
        writeln!(caller.get_mut(), "{answer}")
    }

    fn row(&self) -> String {
        Vec::from_iter(self.peers.links().map(|link| link.state)).join(" ")
    }

    /// Each node's own view of its links, which the others give at their command ports.
    fn domain(&self) -> String {
        let nodes = Vec::from_iter(self.peers.links().map(|link| (link.name.clone(), link.address)));
        let ask = |address| {
            let mut peer =
                TcpStream::connect_timeout(&SocketAddr::new(address, self.port), Duration::from_secs(1))
                    .ok()?;
            let mut row = String::new();
            peer.set_read_timeout(Some(Duration::from_secs(5))).ok()?;
            writeln!(peer, "row").and_then(|()| peer.read_to_string(&mut row)).ok()?;
            Some(row.trim().to_owned())
        };
        let (mut text, mut is_up) = (String::new(), true);
        for (index, (name, address)) in nodes.iter().enumerate() {
            let row = if index == self.peers.id { Some(self.row()) } else { address.and_then(ask) };
            let row = row.unwrap_or_else(|| vec!["I"; nodes.len()].join(" "));
            is_up &= row.split(' ').all(|state| state == "C");
            text += &format!("Node #{index} - {name}: {row}\n");
        }
        format!("{text}Domain State: {}", if is_up { "UP" } else { "DEGRADED" })
    }
}
