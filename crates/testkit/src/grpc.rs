//! A gRPC server over bare HTTP/2, which shares no code with the plugin's.

use bytes::{BufMut, Bytes};
use prost::Message;
use tokio::net::{UnixListener, UnixStream};

/// A gRPC message follows a flag and its length.
const PREFIX_BYTES: usize = 5;

/// A message as it is sent.
pub fn frame(message: &impl Message) -> Bytes {
    let mut bytes = Vec::with_capacity(PREFIX_BYTES + message.encoded_len());
    bytes.put_u8(0);
    bytes.put_u32(message.encoded_len().try_into().unwrap());
    message.encode(&mut bytes).unwrap();
    bytes.into()
}

/// For each call's path, `answer` gives one framed message, and whether the call ends with that.
pub async fn serve(listener: UnixListener, answer: impl Fn(&str) -> (Bytes, bool) + Clone + Send + 'static) {
    while let Ok((connection, _)) = listener.accept().await {
        tokio::spawn(serve_one(connection, answer.clone()));
    }
}

async fn serve_one(connection: UnixStream, answer: impl Fn(&str) -> (Bytes, bool)) -> Result<(), h2::Error> {
    let mut connection = h2::server::handshake(connection).await?;
    // Dropping either half of a call would reset it.
    let mut calls = Vec::new();
    while let Some((request, mut respond)) = connection.accept().await.transpose()? {
        let head = http::Response::builder().header("content-type", "application/grpc").body(()).unwrap();
        let mut body = respond.send_response(head, false)?;
        let (message, is_last) = answer(request.uri().path());
        body.send_data(message, false)?;
        if is_last {
            body.send_trailers(
                [(http::HeaderName::from_static("grpc-status"), 0.into())].into_iter().collect(),
            )?;
        }
        calls.push((request, body));
    }
    Ok(())
}
