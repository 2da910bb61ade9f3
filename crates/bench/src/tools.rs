//! Reads the output of iperf3, sockperf and wrk.

use crate::machine::number_after;
use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

/// What a load program reported, in the units of its workload.
#[derive(Debug, PartialEq)]
pub struct Reading {
    pub value: f64,
    /// The work done, by which CPU time is divided.
    pub work: f64,
}

/// Gbit/s and gigabytes at the receiver, from `iperf3 --json`; nothing if the transfer stalled, which
/// is when more than a quarter of its intervals moved no byte.
pub fn iperf3(output: &str) -> Result<Option<Reading>> {
    let report: Value = serde_json::from_str(output).context("iperf3 printed no JSON")?;
    if let Some(error) = report["error"].as_str() {
        bail!("iperf3: {error}");
    }
    let intervals = report["intervals"].as_array().context("iperf3 reported no intervals")?;
    let silent = intervals.iter().filter(|interval| interval["sum"]["bytes"] == 0).count();
    let received = |field| {
        let number = report["end"]["sum_received"][field].as_f64();
        number.context("iperf3 reported no received total; UDP needs version 3.11 or later")
    };
    let reading = Reading { value: received("bits_per_second")? / 1e9, work: received("bytes")? / 1e9 };
    Ok((silent * 4 <= intervals.len() && reading.work > 0.0).then_some(reading))
}

/// The median round trip in µs, and the number of them, from `sockperf ping-pong --full-rtt`.
pub fn sockperf(output: &str) -> Result<Reading> {
    let after = |marker: &str| {
        let (_, rest) = output.split_once(marker)?;
        rest.split([' ', ';', '\n']).find(|word| !word.is_empty())?.parse().ok()
    };
    Ok(Reading {
        value: after("percentile 50.000 =").context("sockperf reported no median")?,
        work: after("ReceivedMessages=").context("sockperf reported no message count")?,
    })
}

/// Thousands of requests a second, and the number of requests, from `wrk`.
pub fn wrk(output: &str) -> Result<Reading> {
    let line_with = |marker| output.lines().find(|line| line.contains(marker));
    let requests = line_with("requests in").and_then(|line| line.split_whitespace().next()?.parse().ok());
    let requests: f64 = requests.context("wrk reported no request count")?;
    ensure!(requests > 0.0, "wrk finished no request");
    if let Some(line) = line_with("Non-2xx") {
        bail!("wrk: {}", line.trim());
    }
    if let Some(line) = line_with("Socket errors") {
        // Failed requests are not in the rate, so a stray one does no harm.
        let errors: f64 = line.split([' ', ',']).filter_map(|word| word.parse::<f64>().ok()).sum();
        ensure!(errors <= requests / 100.0, "wrk: {}", line.trim());
    }
    let rate = number_after(output, "Requests/sec:").context("wrk reported no rate")?;
    Ok(Reading { value: rate / 1e3, work: requests })
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn iperf3_report(interval_bytes: [u32; 4]) -> String {
        json!({
            "intervals": interval_bytes.map(|bytes| json!({"sum": {"bytes": bytes}})),
            "end": {
                "sum_sent": {"bytes": 9e9, "bits_per_second": 36e9},
                "sum_received": {"bytes": 1e9, "bits_per_second": 4e9},
            },
        })
        .to_string()
    }

    #[test]
    fn iperf3_counts_what_was_received() {
        assert_eq!(iperf3(&iperf3_report([5, 5, 0, 5])).unwrap(), Some(Reading { value: 4.0, work: 1.0 }));
    }

    #[test]
    fn iperf3_stalls_and_errors_are_no_readings() {
        assert_eq!(iperf3(&iperf3_report([5, 0, 0, 5])).unwrap(), None);
        let error = iperf3(r#"{"error": "unable to connect"}"#).unwrap_err();
        assert_eq!(error.to_string(), "iperf3: unable to connect");
    }

    #[test]
    fn sockperf_gives_the_median_and_all_messages() {
        let output = "sockperf: [Total Run] RunTime=1.000 sec; SentMessages=901; ReceivedMessages=900\n\
            sockperf: [Valid Duration] RunTime=0.550 sec; SentMessages=500; ReceivedMessages=500\n\
            sockperf: ---> percentile 75.000 =   70.125\n\
            sockperf: ---> percentile 50.000 =   66.500\n";
        assert_eq!(sockperf(output).unwrap(), Reading { value: 66.5, work: 900.0 });
        assert!(sockperf("sockperf: No messages were received from the server.").is_err());
    }

    #[test]
    fn wrk_rates_count_only_if_requests_succeeded() {
        let output = |extra| format!("  4000 requests in 2.00s, 5MB read\n{extra}\nRequests/sec:   2000.00\n");
        assert_eq!(wrk(&output("")).unwrap(), Reading { value: 2.0, work: 4000.0 });
        assert!(wrk(&output("  Socket errors: connect 0, read 1, write 0, timeout 0")).is_ok());
        assert!(wrk(&output("  Socket errors: connect 0, read 900, write 0, timeout 0")).is_err());
        assert!(wrk(&output("  Non-2xx or 3xx responses: 4000")).is_err());
    }
}
